"""Ways of showing a model its tools. Each is an exchange that gives a `Reading`."""
