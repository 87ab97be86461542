"""The keys and tensor shapes of real models, with no weights: one file for each family.

A flagship has its full size, and serves for plans and simulations. A slice has the real widths and weight types but
fewer layers or experts, so that it can be written and timed.
"""

from collections.abc import Callable
from functools import partial

from tools.shapes import afmoe, deepseek, deepseek4, glm4moe, gpt_oss, mimo2, minimax, qwen_hybrid, step35
from tools.shapes.parts import Shape

FLAGSHIPS: dict[str, Callable[[], Shape]] = {
    "Step-3.5-Flash": step35.flagship,
    "Trinity-Large": afmoe.flagship,
    "GLM-4.7": glm4moe.flagship,
    "MiniMax-M2": minimax.m2,
    "MiniMax-M3": minimax.m3,
    "MiMo-V2.5": mimo2.flagship,
    "gpt-oss-120b": gpt_oss.flagship,
    "DeepSeek-V3": deepseek.deepseek_v3,
    "DeepSeek-V3.2": deepseek.deepseek_v3_2,
    "DeepSeek-V4-Flash": deepseek4.flash,
    "Kimi-K2": deepseek.kimi_k2,
    "GLM-5": deepseek.glm_5,
    "GLM-5.2": deepseek.glm_5_2,
    "Qwen3.5-397B": qwen_hybrid.flagship,
}

# Each takes the keyword `experts`.
SLICES: dict[str, Callable[..., Shape]] = {
    "afmoe": afmoe.four_layers,
    "deepseek-v4": deepseek4.five_layers,
    "glm-5": deepseek.glm_5_slice,
    "gpt-oss": gpt_oss.three_layers,
    "kimi-k2": deepseek.kimi_k2_slice,
    "qwen3.5": qwen_hybrid.four_layers,
    "step35": step35.four_layers,
    "step35-mtp": partial(step35.four_layers, draft_heads=3),
    "step35-whole": step35.whole_depth,
    "step35-whole-mtp": partial(step35.whole_depth, draft_heads=3),
}
