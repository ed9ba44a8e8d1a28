"""Writing a trained model as a transformers folder, checking that folder, and uploading it."""
