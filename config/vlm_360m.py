# A larger language model. It goes after config/vlm_stage1.py; later stages take it from that run.
llm = "HuggingFaceTB/SmolLM2-360M"
