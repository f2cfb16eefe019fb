"""The trained encoder that the package ships. `model/README.md` is its model card."""
