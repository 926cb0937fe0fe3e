"""The survey's architectures, from transformers, timm and diffusers, with seeded weights.

All have their real widths and inputs. Where a model repeats one layer, it has two of them, which give the same kernels.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import timm
import torch
import transformers as hf
from torch import Tensor

from benchmarks.zoo import Case, settle_batch_norms, wrap

_TWO = {"num_hidden_layers": 2}
_VOCABULARY = {"vocab_size": 32000, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}


def _image(side: int = 224, channels: int = 3) -> Tensor:
    return torch.randn(1, channels, side, side)


def _tokens(count: int) -> Tensor:
    return torch.randint(3, 20000, (1, count))


def _timm(name: str, side: int = 224, **settings: Any) -> Case:
    model = timm.create_model(name, **settings)
    return settle_batch_norms(model, torch.randn(2, 3, side, side)), {"image": _image(side)}


def _transformers(kind: str, settings: dict[str, Any], **inputs: Callable[[], Tensor]) -> Callable[[], Case]:
    def build() -> Case:
        model_class = getattr(hf, kind)
        model = model_class(model_class.config_class(**settings))
        return wrap(model, **{name: make() for name, make in inputs.items()})

    return build


def _text(kind: str, tokens: int = 256, **settings: Any) -> Callable[[], Case]:
    return _transformers(kind, _TWO | settings, input_ids=partial(_tokens, tokens))


def _decoder(kind: str, width: int, hidden: int, heads: int, kv_heads: int, **settings: Any) -> Callable[[], Case]:
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_attention_heads": heads}
    return _text(kind, **_VOCABULARY, **sizes, num_key_value_heads=kv_heads, **settings)


def _vision(kind: str, side: int = 224, **settings: Any) -> Callable[[], Case]:
    return _transformers(kind, settings, pixel_values=partial(_image, side))


def _whisper() -> Case:
    config = hf.WhisperConfig(
        d_model=512, encoder_layers=2, encoder_attention_heads=8, encoder_ffn_dim=2048, decoder_attention_heads=8
    )
    return wrap(hf.WhisperModel(config).encoder, input_features=torch.randn(1, 80, 3000))


def _stable_diffusion() -> Case:
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(320, 640), layers_per_block=1, cross_attention_dim=768,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )  # fmt: skip
    return wrap(
        model, sample=_image(64, 4), timestep=torch.tensor([500.0]), encoder_hidden_states=torch.randn(1, 77, 768)
    )


def _vae_decoder() -> Case:
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    vae = diffusers.AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=1, **blocks)
    return vae.decoder, {"latents": _image(32, 4)}


def _dit() -> Case:
    model = diffusers.DiTTransformer2DModel(num_layers=2)
    return wrap(model, hidden_states=_image(32, 4), timestep=torch.tensor([500]), class_labels=torch.tensor([7]))


_BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
_RELATIVE = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
_EXPERTS = {"num_local_experts": 32, "num_experts_per_tok": 8, "experts_implementation": "batched_mm"}

ARCHITECTURES: dict[str, Callable[[], Case]] = {
    "convnext": partial(_timm, "convnext_tiny", depths=(1, 1, 2, 1)),
    "convnext_v2": partial(_timm, "convnextv2_tiny", depths=(1, 1, 2, 1)),
    "convmixer": lambda: (timm.models.ConvMixer(768, 2, kernel_size=9, patch_size=7), {"image": _image()}),
    "efficientnet": partial(_timm, "efficientnet_b0"),
    "mobilenet_v3": partial(_timm, "mobilenetv3_large_100"),
    "ghostnet": partial(_timm, "ghostnet_100"),
    "regnet": partial(_timm, "regnety_008"),
    "se_resnext": partial(_timm, "seresnext26d_32x4d"),
    "res2net": partial(_timm, "res2net50_26w_4s", layers=(1, 2, 2, 1)),
    "resnet_group_norm": partial(_timm, "resnet50_gn", layers=(1, 2, 2, 1)),
    "densenet": partial(_timm, "densenet121", block_config=(3, 3, 3, 3)),
    "inception": partial(_timm, "inception_v3", 299),
    "mobilevit": partial(_timm, "mobilevit_xs", 256),
    "swin": partial(_timm, "swin_tiny_patch4_window7_224", depths=(2, 2, 2, 2)),
    "poolformer": lambda: (timm.models.MetaFormer(depths=(1, 1, 2, 1)), {"image": _image()}),
    "mlp_mixer": lambda: (timm.models.MlpMixer(num_blocks=2, embed_dim=768), {"image": _image()}),
    "segformer": _vision("SegformerForSemanticSegmentation", 512, num_labels=150, depths=[1, 1, 1, 1]),
    "dinov2": _vision("Dinov2Model", 518, image_size=518, **_TWO),
    "clip_vision": _vision("CLIPVisionModel", **_TWO),
    "deberta": _text("DebertaV2Model", vocab_size=32000, **_BASE, **_RELATIVE),
    "modern_bert": _text("ModernBertModel", 512),
    "albert": _text("AlbertModel", **_BASE),
    "bloom": _text("BloomForCausalLM", hidden_size=1024, n_head=16, **_VOCABULARY),
    "qwen3": _decoder("Qwen3ForCausalLM", 1024, 3072, 16, 8),
    "gemma2": _decoder("Gemma2ForCausalLM", 2304, 9216, 8, 4),
    "granite_moe": _decoder("GraniteMoeForCausalLM", 1024, 512, 16, 8, **_EXPERTS),
    "whisper": _whisper,
    "wav2vec2": _transformers("Wav2Vec2Model", _TWO, input_values=partial(torch.randn, 1, 80000)),
    "stable_diffusion": _stable_diffusion,
    "vae_decoder": _vae_decoder,
    "dit": _dit,
}  # fmt: skip
