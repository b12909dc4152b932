"""save_in_4bit.py MODEL OUTPUT: saves a model in bitsandbytes' NF4, vision tower and all."""

import json
import sys
from pathlib import Path

from make_models import model_class
from transformers import BitsAndBytesConfig


def main() -> None:
    folder, output = map(Path, sys.argv[1:])
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    config = json.loads((folder / "config.json").read_text())
    model = model_class(config).from_pretrained(folder, device_map="cpu", quantization_config=nf4)
    model.save_pretrained(output)
    print("null")


if __name__ == "__main__":
    main()
