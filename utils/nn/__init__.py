"""What the families' networks share: attention, scoring, generation and LoRA. It knows nothing of training."""

from ..data.batch import Batch, RowShape, Segment
from .attention import Attend, Attention, SegmentAttention
from .layers import RMSNorm
from .scoring import Head

__all__ = ["Attend", "Attention", "Batch", "Head", "RMSNorm", "RowShape", "Segment", "SegmentAttention"]  # for model.py
