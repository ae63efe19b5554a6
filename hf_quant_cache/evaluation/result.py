"""What an evaluation finds for one config."""

from dataclasses import dataclass

from ..config import PerLayer


@dataclass(frozen=True)
class Result:
    name: str
    perplexity: float
    kl: float  # The mean KL divergence from the baseline's predictions, in nats per token.
    kl_standard_error: float
    top1_agreement: float  # The share of tokens at which the baseline's likeliest token is the likeliest here too.
    bytes_per_token: int  # Scales included.
    bits_per_value: float
    clipped: float  # The share of all keys and values that lay outside their static range.
    clipped_keys: PerLayer  # The same share, by layer and head.
    clipped_values: PerLayer
