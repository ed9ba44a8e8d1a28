"""The reference model of DPO and GRPO: the model as the run began, without a second copy of it in memory."""
