// Copies between views of any float types.
#include "common.cuh"

// y = x, or zero without x.
KERNEL(256) convert(View x, View y, i64 cols) {
    Cell<4> cell(cols);
    if (!cell.count) return;
    store(y, cell.row, cell.col, cell.count, load<4>(x, cell.row, cell.col, x.data ? cell.count : 0));
}
TILE(convert, 256 * 4)

// The `heads` heads of `fused` belong to `first` and `second` in turn. A thread takes 4 channels.
KERNEL(256) split_heads(View fused, View first, View second, int heads, int size, int inverse) {
    u32 groups = (size + 3) / 4;
    Cell<1> cell(heads * groups);
    if (!cell.count) return;
    int head = u32(cell.col) / groups, channel = u32(cell.col) % groups * 4, count = size - channel;
    View half = head % 2 ? second : first;
    int fused_col = head * size + channel, half_col = head / 2 * size + channel;
    Floats<4> values = load<4>(inverse ? half : fused, cell.row, inverse ? half_col : fused_col, count);
    store(inverse ? fused : half, cell.row, inverse ? fused_col : half_col, count, values);
}
TILE(split_heads, 256)
