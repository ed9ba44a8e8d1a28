"""How the tensors in a model's files become its parameters: renamed, stacked, dequantized, or inside a larger model."""
