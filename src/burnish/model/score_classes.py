"""A class with a score head for families that Transformers gives only a language head, such as LFM2 and Nemotron-H."""

from functools import cache
from typing import Any

import transformers
from transformers.modeling_layers import GenericForSequenceClassification


@cache
def score_class(config_class: type) -> Any:
    """It is built as Transformers builds Llama's, and has the two constructors of an auto class."""
    language_models = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if config_class in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING or config_class not in language_models:
        return transformers.AutoModelForSequenceClassification
    family = next(base for base in language_models[config_class].__mro__ if base.__name__.endswith("PreTrainedModel"))

    def from_config(cls: Any, config: Any, trust_remote_code: bool, **options: Any) -> Any:
        return cls._from_config(config, **options)

    # Transformers reads a class's module to learn which attention and experts it can take.
    members = {"__module__": family.__module__, "from_config": classmethod(from_config)}
    name = family.__name__.removesuffix("PreTrainedModel") + "ForSequenceClassification"
    return type(name, (GenericForSequenceClassification, family), members)
