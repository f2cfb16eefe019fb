# After Johnson, Pain and West (arXiv 2510.14453). Only the generated grid is the paper's method.
# The sizes suit a 3B model. With a hosted model, remove test_rows and validation_rows.
# To measure how answers vary, as the paper does, add `repeats: 5`, `temperature: 0.7`
# and `wordings: [original, reworded]`.
name: nlt-vs-json
tasks: [../datasets/music-club, ../datasets/wellbeing]
styles:
  generated grid: {kind: grid, thinking: brief, generate: true}
  scored grid: {kind: grid}  # One pass in process. On a server it is a generated grid without thinking.
  ask: {kind: ask}
  json: {kind: json}
  native: {kind: native}
models: [local]
optimizers: [untuned, fixed-demos]  # Both, since demos help some styles and harm others.
test_rows: 24
validation_rows: 2
