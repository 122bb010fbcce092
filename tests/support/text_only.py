"""Text models with a head, for the families that transformers has only with a vision model.

They are saved and loaded under the release's names, by the multimodal model's own conversion mapping.
"""

import torch
import transformers
from transformers import conversion_mapping


class TextOnly:
    """A mixin for a `PreTrainedModel`, which then consists of its `text_class` and a head."""

    def __init__(self, config):
        super().__init__(config)
        self.model = torch.nn.ModuleDict({"language_model": self.text_class(config)})
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @classmethod
    def from_config(cls, config, **options):
        return cls._from_config(config, **options)

    def forward(self, input_ids):
        logits = self.lm_head(self.model.language_model(input_ids, use_cache=False).last_hidden_state)
        if cap := getattr(self.config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        return transformers.modeling_outputs.CausalLMOutput(logits=logits)


def _text_only(prefix, wrapper_type):
    config_class, text_class, base = (
        getattr(transformers, prefix + name) for name in ("TextConfig", "TextModel", "PreTrainedModel")
    )
    name = f"{prefix}TextOnly"
    if mapping := conversion_mapping.get_checkpoint_conversion_mapping(wrapper_type):
        conversion_mapping.register_checkpoint_conversion_mapping(name, mapping)
    return type(name, (TextOnly, base), {"config_class": config_class, "text_class": text_class})


# By the text model's model_type.
CLASSES = {
    "step3p5": _text_only("Step3p7", "step3p7"),
    "mistral_large4_text": _text_only("MistralLarge4", "mistral_large4"),
}
