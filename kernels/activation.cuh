// f(x), or f(gate) * up of [gate | up]. SiLU and GELU are x * sigmoid(u): u = x, or twice the argument of tanh.
#pragma once
#include "common.cuh"

constexpr float GELU_SCALE = 1.5957691216057308f, GELU_CUBIC = 0.044715f;

enum Function : int { SILU, GELU, SIGMOID };

// `y` is the output. Only the backward pass has `dy` and `dx`, and there `y` may be absent.
struct Activation {
    View x, y, dy, dx;
    int cols, gated;
    Function function;
};

struct Gate {
    float value, slope;

    INLINE Gate(float x, Function function) {
        float u = function != GELU ? x : GELU_SCALE * (x + GELU_CUBIC * x * x * x);
        float du = function != GELU ? 1 : GELU_SCALE * (1 + 3 * GELU_CUBIC * x * x);
        float sigmoid = __fdividef(1, 1 + __expf(-u));
        value = (function == SIGMOID ? 1 : x) * sigmoid;
        slope = (function == SIGMOID ? 0 : sigmoid) + value * (1 - sigmoid) * du;
    }
};

INLINE Floats<8> activate(Floats<8> gate, Floats<8> up, const Activation& op) {
    UNROLL for (int i = 0; i < 8; i++) gate[i] = Gate(gate[i], op.function).value * (op.gated ? up[i] : 1);
    return gate;
}

struct ActivationGradients {
    Floats<8> d_gate, d_up, output;

    INLINE ActivationGradients(Floats<8> gate, Floats<8> up, Floats<8> dy, const Activation& op) {
        UNROLL for (int i = 0; i < 8; i++) {
            Gate at(gate[i], op.function);
            output[i] = at.value * (op.gated ? up[i] : 1);
            d_gate[i] = dy[i] * at.slope * (op.gated ? up[i] : 1);
            d_up[i] = dy[i] * at.value;
        }
    }
};
