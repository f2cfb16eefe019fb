"""Training the encoder that the package ships. Its model card says how to run this."""
