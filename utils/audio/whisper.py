"""Whisper as judges and losses use it: frozen, in one precision, and on windows shorter than its own 30 s."""

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..hub import load_from_transformers


class Whisper:
    def __init__(self, name: str, setting: str, device: torch.device, dtype: torch.dtype) -> None:
        if load_from_transformers("AutoConfig", name, setting).model_type != "whisper":
            raise UserError(f"{setting}={name} is no Whisper, which recordings need. Try openai/whisper-tiny.")
        is_plain_faster = device.type == "cpu" and dtype == torch.bfloat16  # than the fused kernel, two or three times
        options = {"dtype": dtype, "attn_implementation": "eager" if is_plain_faster else "sdpa"}
        self.model = load_from_transformers("AutoModelForSpeechSeq2Seq", name, setting, **options)
        self.model.to(device).eval().requires_grad_(False)
        self.encoder = self.model.model.encoder
        self._positions = self.encoder.embed_positions.weight

    def taking(self, log_mels: Tensor) -> Tensor:
        """Set the encoder's window to the length of these (clips, bands, spectra), and return them as its input."""
        n_states = log_mels.shape[2] // 2
        self.encoder.config.max_source_positions = n_states
        self.encoder.embed_positions = nn.Embedding.from_pretrained(self._positions[:n_states])
        return log_mels.to(self._positions)
