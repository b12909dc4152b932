"""greedy_text.py MODEL QUESTIONS prints the greedy answer to each question in a JSON list."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast


def main() -> None:
    folder, questions = map(Path, sys.argv[1:])
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(folder)
    answers = []
    for question in json.loads(questions.read_text()):
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )["input_ids"]
        ids = model.generate(prompt, max_new_tokens=30, do_sample=False)[0, prompt.shape[1] :]
        answers.append(tokenizer.decode(ids, skip_special_tokens=True).strip())
    print(json.dumps(answers))


if __name__ == "__main__":
    main()
