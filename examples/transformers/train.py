"""Fine-tunes a text encoder with transformers' Trainer, to tell sentences on food from sentences on the weather."""

import itertools
import random
from dataclasses import dataclass, field

import transformers
from transformers import HfArgumentParser, PreTrainedModel, PreTrainedTokenizerBase, Trainer, TrainingArguments

OPENINGS = ("I like the", "We talked about the", "Nobody expected the", "Tell me about the", "She forgot the")
TOPICS = (("soup", "bread", "cheese", "noodles", "apples"), ("rain", "snow", "fog", "thunder", "sunshine"))


@dataclass
class ModelArguments:
    model: str = field(default="", metadata={"help": "A Hub name or a folder. Without it, the weights are random."})


def load(name: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    if name:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=384, **shape)
    return transformers.BertForSequenceClassification(config), transformers.ByT5Tokenizer()


def main() -> None:
    chosen, arguments = HfArgumentParser((ModelArguments, TrainingArguments)).parse_args_into_dataclasses()
    transformers.set_seed(arguments.seed)
    model, tokenizer = load(chosen.model)
    examples = [
        {**tokenizer(f"{opening} {word}."), "label": label}
        for label, words in enumerate(TOPICS)
        for opening, word in itertools.product(OPENINGS, words)
    ]
    random.Random(0).shuffle(examples)
    trainer = Trainer(
        model, arguments, train_dataset=examples[10:], eval_dataset=examples[:10], processing_class=tokenizer
    )
    trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)


if __name__ == "__main__":
    main()
