"""Tiny models of KerasHub's families, and what each option does for them."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras_hub import models

# No other size in these models is 37, so a tensor that ends in it holds logits.
WORDS, LENGTH, ROWS = 37, 16, 8
SIZES = {"vocabulary_size": WORDS, "num_layers": 2, "hidden_dim": 8, "intermediate_dim": 16}
GROUPED = {"num_query_heads": 2, "num_key_value_heads": 1}
CAPPED = GROUPED | {
    "head_dim": 4,
    "use_post_ffw_norm": True,
    "use_post_attention_norm": True,
    "use_sliding_window_attention": True,
    "sliding_window_size": 6,
    "final_logit_soft_cap": 3.0,
    "attention_logit_soft_cap": 5.0,
}

_random = np.random.default_rng(0)
_lengths = np.array([5, 3, 8, 7, LENGTH, 4, 6, 11])[:, None]
MASK = (np.arange(LENGTH) < _lengths).astype("int32")
TOKENS, TARGETS = _random.integers(1, WORDS, (2, ROWS, LENGTH), "int32") * MASK
# The first half of each text is its prompt.
ANSWERS = MASK * (np.arange(LENGTH) >= _lengths // 2).astype("int32")
IMAGES = _random.random((ROWS, 8, 8, 3), "float32")
TEXT = {"token_ids": TOKENS, "padding_mask": MASK}
ENCODED, DECODED = ({f"{side}_{k}": x for k, x in TEXT.items()} for side in ("encoder", "decoder"))
NEXT_WORDS, LABELS = (TARGETS, ANSWERS.astype("float32")), (TOKENS[:, 0] % 3,)


class Family(NamedTuple):
    make: Callable[[], keras.Model]
    # The types of its blocks.
    blocks: tuple[str, ...]
    data: tuple = (TEXT, *NEXT_WORDS)
    # By option: what the error says, if the option is refused.
    refusals: dict[str, str] = {}  # noqa: RUF012
    # The types that see the whole batch, and what is cut in them.
    cut: tuple[str, ...] = ()
    lora: list[str] | None = None


def causal(name, **sizes):
    backbone, task = (getattr(models, name + part) for part in ("Backbone", "CausalLM"))
    return lambda: task(backbone=backbone(**SIZES, **sizes), preprocessor=None)


def bart():
    backbone = models.BartBackbone(**SIZES, num_heads=2, dropout=0.0, max_sequence_length=LENGTH)
    return models.BartSeq2SeqLM(backbone, preprocessor=None)


def with_logits(backbone):
    """T5 and Whisper come without a task."""
    hidden = backbone(backbone.input)["decoder_sequence_output"]
    model = keras.Model(backbone.input, backbone.token_embedding(hidden, reverse=True))
    vars(model)["backbone"] = backbone
    return model


def whisper():
    lengths = {"max_encoder_sequence_length": 12, "max_decoder_sequence_length": LENGTH}
    return with_logits(models.WhisperBackbone(**SIZES, num_heads=2, num_mels=4, **lengths))


def bert():
    backbone = models.BertBackbone(**SIZES, num_heads=2, dropout=0.0, max_sequence_length=LENGTH)
    return models.BertTextClassifier(backbone, 3, preprocessor=None, dropout=0.0)


def vit():
    backbone = models.ViTBackbone((8, 8, 3), (4, 4), 2, 2, 8, 16)
    return models.ViTImageClassifier(backbone, 3, preprocessor=None)


def resnet():
    backbone = models.ResNetBackbone([64], [3], [64, 4], [1, 1], [1, 1], "basic_block")
    return models.ResNetImageClassifier(backbone, 3, preprocessor=None)


_PICTURE = {"vit_patch_size": 4, "vit_num_heads": 2, "vit_hidden_dim": 8, "vit_num_layers": 2}
_EXPERTS = GROUPED | {"num_experts": 3, "top_k": 2}
_BALANCE = {"trim_padding": "adds a loss without a row for each row"}
_NO_POSITIONS = {"positions": "one output, of the shape"}
_NO_TEXT = _NO_POSITIONS | {"trim_padding": "nothing marks the padding"}

FAMILIES = {
    "GPT-2": Family(
        causal("GPT2", num_heads=2, dropout=0.0, max_sequence_length=LENGTH),
        ("TransformerDecoder",),
    ),
    "Llama 3": Family(causal("Llama3", **GROUPED), ("LlamaTransformerDecoder",)),
    "Gemma 2": Family(causal("Gemma", **CAPPED), ("GemmaDecoderBlock",)),
    "Gemma 3": Family(causal("Gemma3", image_size=None, **CAPPED), ("Gemma3DecoderBlock",)),
    "Qwen": Family(causal("Qwen", **GROUPED), ("QwenTransformerDecoder",)),
    "Mistral": Family(
        causal("Mistral", sliding_window=6, **GROUPED), ("MistralTransformerDecoder",)
    ),
    "Phi-3": Family(causal("Phi3", **GROUPED), ("Phi3Decoder",)),
    "Mixtral": Family(
        causal("Mixtral", router_aux_loss_coef=0.5, **_EXPERTS),
        ("MixtralTransformerDecoder",),
        refusals=_BALANCE,
        cut=("CachedMixtralAttention", "MixtralMoeExperts"),
    ),
    "Qwen MoE": Family(
        causal(
            "QwenMoe",
            moe_intermediate_dim=12,
            shared_expert_intermediate_dim=12,
            router_aux_loss_coefficient=0.5,
            **_EXPERTS,
        ),
        ("QwenMoeTransformerDecoder",),
        refusals=_BALANCE,
        cut=("QwenMoeAttention", "QwenMoeExperts", "QwenMoeMLP"),
    ),
    "PaliGemma": Family(
        causal(
            "PaliGemma", image_size=8, head_dim=4, vit_intermediate_dim=8, **_PICTURE, **GROUPED
        ),
        ("PaliGemmaDecoderBlock", "PaliGemmaVitEncoderBlock"),
        (TEXT | {"images": IMAGES, "response_mask": ANSWERS}, *NEXT_WORDS),
    ),
    "BERT": Family(
        bert, ("TransformerEncoder",), (TEXT | {"segment_ids": ANSWERS}, *LABELS), _NO_POSITIONS
    ),
    "BART": Family(
        bart, ("TransformerEncoder", "TransformerDecoder"), (ENCODED | DECODED, *NEXT_WORDS)
    ),
    "T5": Family(
        lambda: with_logits(models.T5Backbone(**SIZES, num_heads=2, dropout=0.0)),
        ("T5TransformerLayer",),
        (ENCODED | DECODED, *NEXT_WORDS),
        lora=["query_projector", "value_projector"],
    ),
    "Whisper": Family(
        whisper,
        ("WhisperEncoder", "WhisperDecoder"),
        (DECODED | {"encoder_features": IMAGES.reshape(ROWS, -1, 4)[:, :12]}, *NEXT_WORDS),
    ),
    "ViT": Family(vit, ("ViTEncoderBlock",), (IMAGES, *LABELS), _NO_TEXT),
    "ResNet": Family(
        resnet, ("Conv2D",), (IMAGES, *LABELS), _NO_TEXT, lora=["stack1_block0_1_conv"]
    ),
}
