# How much of each tool a model needs to see, after the post "Two ways to show a model its tools".
# A small model needs demos to keep the form, but they give away some of what a short listing leaves out.
# With a hosted model, use `untuned`, and remove test_rows and validation_rows.
name: tool-listings
tasks: [../datasets/shop]
styles:
  none: {kind: json, listing: none}
  names: {kind: json, listing: names}
  lean: {kind: json, listing: lean}
  full: {kind: json, listing: full}
  ask: {kind: ask}
  native: {kind: native}
models: [local]
optimizers: [fixed-demos]
demos: 4
calls_only: true
test_rows: 48
validation_rows: 2
