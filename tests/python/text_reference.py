"""Token ids from sentencepiece, tiktoken and transformers, for tests/suite/text/parity.rs.

text_reference.py build GOLDEN DIR      writes one tokenizer folder of each kind into DIR
text_reference.py families GOLDEN DIR   the same with each family's pipeline and its own template
text_reference.py run JOBS              prints the ids that the jobs in a JSON file ask for
"""

import base64
import importlib.util
import json
import re
import shutil
import sys
import unicodedata
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any
from unittest import mock

import sentencepiece
import tiktoken
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

SPECIAL = """<s> </s> <|im_start|> <|im_end|> <|begin_of_text|> <|start_header_id|>
<|end_header_id|> <|eot_id|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>"""
CONTROL = "[INST] [/INST] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS]"
ORDINARY = "<think> </think> <tool_call> </tool_call>"
MARKER = re.compile(r"<\|\w+\|?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>")
FAMILY_TEMPLATES = {
    "gemma": "gemma gemma3 gemma4_v5 gemma4_v10",
    "phi3": "phi3 phi3_5",
    "qwen3.5": "qwen3_5_nothink qwen3_5_think qwen3_coder_next",
    "cased": "phi4_mini mistral_nemo mistral_medium_3_5",
    "llama3": "glm4moe phi4 smollm3",
}
# Splits where the case changes, in the manner of Mistral's Tekken and of Phi-4-mini.
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*|\p{{N}}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def pattern(digits: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def ranks(path: Path) -> dict[bytes, int]:
    lines = (line.split() for line in path.read_text().splitlines())
    return {base64.b64decode(token): int(rank) for token, rank in lines}


def bpe(pieces: list[str], **options: bool) -> Tokenizer:
    """Any two pieces merge into their union, in the order of the pieces."""
    ids = {piece: index for index, piece in enumerate(pieces)}
    splits = ((piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece)))
    merges = [(left, right) for left, right in splits if left in ids and right in ids]
    return Tokenizer(models.BPE(ids, merges, **options))


def save(tokenizer: Tokenizer, folder: Path, special: str) -> None:
    tokenizer.add_special_tokens(special.split())
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def byte_level(golden: Path, words: str, nfc: bool) -> Tokenizer:
    prints = [*range(33, 127), *range(161, 173), *range(174, 256)]
    moved = [byte for byte in range(256) if byte not in prints]
    letters = {byte: chr(byte) for byte in prints} | {b: chr(256 + n) for n, b in enumerate(moved)}
    tokens = ranks(golden / "qwen1/qwen.tiktoken")
    pieces = ["".join(letters[byte] for byte in token) for token in tokens][:40_000]
    tokenizer = bpe(pieces, ignore_merges=not nfc)
    if nfc:
        tokenizer.normalizer = normalizers.NFC()
    split = pre_tokenizers.Split(Regex(words), "isolated")
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, spell])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def build_byte_level(golden: Path, out: Path) -> None:
    for name, digits in [("qwen2", r"\p{N}"), ("llama3", r"\p{N}{1,3}")]:
        tokenizer = byte_level(golden, pattern(digits), nfc=name == "qwen2")
        tokenizer.add_tokens(ORDINARY.split())
        save(tokenizer, out / name, SPECIAL)
    (out / "glm4").mkdir()
    shutil.copyfile(golden / "qwen1/qwen.tiktoken", out / "glm4/tokenizer.model")
    (out / "glm4/tokenizer_config.json").write_text('{"tokenizer_class": "ChatGLM4Tokenizer"}')


def converted(golden: Path) -> Tokenizer:
    model = sentencepiece.SentencePieceProcessor(str(golden / "chatglm2-6b/tokenizer.model"))
    pieces = [model.id_to_piece(index) for index in range(model.vocab_size())]
    return bpe(pieces, byte_fallback=True)


def build_converted(golden: Path, out: Path) -> None:
    for name in ["llama2", "mistral", "general"]:
        tokenizer = converted(golden)
        if name == "llama2":
            steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            tokenizer.normalizer = normalizers.Sequence(steps)
        elif name == "mistral":
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:
            tokenizer.normalizer = normalizers.NFKC()
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        save(tokenizer, out / name, f"{SPECIAL} {CONTROL}" if name == "mistral" else SPECIAL)


def build_trained(golden: Path, out: Path) -> None:
    """Small models with no byte fallback, so that most characters are unknown."""
    strings = json.loads((golden / "baichuan/expected.json").read_text())["strings"]
    for kind in ["unigram", "bpe"]:
        (out / kind).mkdir()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(string["text"] for string in strings * 3),
            model_prefix=str(out / kind / "tokenizer"),
            model_type=kind,
            vocab_size=300,
            hard_vocab_limit=False,
            user_defined_symbols=["<think>", "ＡＢ"],
            minloglevel=2,
        )


def build(golden: Path, out: Path) -> None:
    build_byte_level(golden, out)
    build_converted(golden, out)
    build_trained(golden, out)
    hub = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns="*token*.json")
    (out / "smollm2").mkdir()
    for file in Path(hub).glob("*token*.json"):
        shutil.copyfile(file, out / "smollm2" / file.name)


def pipeline(golden: Path, kind: str) -> Tokenizer:
    """A family's steps, on a vocabulary that is at hand."""
    if kind in ("gemma", "phi3"):
        tokenizer = converted(golden)
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps) if kind == "phi3" else steps[1]
        if kind == "gemma":
            tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
            tokenizer.add_tokens([AddedToken("\n" * n, normalized=False) for n in (1, 2, 3)])
        spelling = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(spelling)
        return tokenizer
    from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

    words = {"qwen3.5": PRETOKENIZE_REGEX, "cased": CASED_WORDS}.get(kind, pattern(r"\p{N}{1,3}"))
    tokenizer = byte_level(golden, words, nfc=kind == "qwen3.5")
    tokenizer.add_tokens(ORDINARY.split())
    return tokenizer


def build_families(golden: Path, out: Path) -> None:
    """The templates are the authors' own, as TRL keeps them."""
    trl = importlib.util.find_spec("trl")
    assert trl and trl.origin, "TRL is not installed"
    for kind, names in FAMILY_TEMPLATES.items():
        steps = pipeline(golden, kind).to_str()
        for name in names.split():
            template = Path(trl.origin).parent / "chat_templates" / f"{name}.jinja"
            markers = sorted(set(MARKER.findall(template.read_text())))
            tokenizer = Tokenizer.from_str(steps)
            # Phi-3's markers swallow the white space after them.
            tokenizer.add_special_tokens([AddedToken(it, rstrip=kind == "phi3") for it in markers])
            save(tokenizer, out / name, "<s> </s>")
            shutil.copyfile(template, out / name / "chat_template.jinja")


def name_white_space(text: str) -> str:
    text = text.replace("\n", "<n>").replace("\t", "<|tab|>")
    for count in range(80, 1, -1):
        text = text.replace(" " * count, f"<|blank_{count}|>")
    return text


def tiktoken_encoder(path: Path, digits: str) -> Callable[[str], list[int]]:
    encoding = tiktoken.Encoding(
        path.name, pat_str=pattern(digits), mergeable_ranks=ranks(path), special_tokens={}
    )
    return encoding.encode_ordinary


def encoder(folder: Path) -> Callable[[str], list[int]]:
    if (folder / "tokenizer.json").exists():
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.encode_special_tokens = True
        return lambda text: tokenizer.encode(text, add_special_tokens=False).ids
    if (folder / "qwen.tiktoken").exists():
        encode = tiktoken_encoder(folder / "qwen.tiktoken", r"\p{N}")
        return lambda text: encode(unicodedata.normalize("NFC", text))
    if folder.name == "glm4":
        return tiktoken_encoder(folder / "tokenizer.model", r"\p{N}{1,3}")
    if (folder / "ice_text.model").exists():
        ice = sentencepiece.SentencePieceProcessor(str(folder / "ice_text.model"))
        return lambda text: ice.encode(name_white_space(text))
    model = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    return lambda text: model.encode(text)


def chat_ids(job: dict[str, Any]) -> list[list[int]]:
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(job["folder"])
    tokenizer.chat_template = Path(job["template"]).read_text()
    return [
        tokenizer.apply_chat_template(
            chat["messages"],
            tools=chat["tools"],
            add_generation_prompt=chat["prompt"],
            return_dict=True,
            date="26 Jul 2024",
            **chat.get("variables", {}),
        )["input_ids"]
        for chat in job["chats"]
    ]


def run(job: dict[str, Any]) -> list[list[int]]:
    if "chats" in job:
        today = mock.Mock(now=lambda: datetime(2024, 7, 26))
        with mock.patch("transformers.utils.chat_template_utils.datetime", today):
            return chat_ids(job)
    return list(map(encoder(Path(job["folder"])), job["texts"]))


if __name__ == "__main__":
    if builder := {"build": build, "families": build_families}.get(sys.argv[1]):
        builder(Path(sys.argv[2]), Path(sys.argv[3]))
        print("null")
    else:
        print(json.dumps([run(job) for job in json.loads(Path(sys.argv[2]).read_text())]))
