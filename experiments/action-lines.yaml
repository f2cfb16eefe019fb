# ACTION lines against JSON, after NDK-SDK's README. Only rows with labelled calls are tested.
# With a hosted model, remove test_rows and validation_rows.
name: action-lines
tasks: [../datasets/shop]
styles:
  action: {kind: action}
  action with gate: {kind: action, gate: true}
  ask: {kind: ask}
  json: {kind: json}
  native: {kind: native}
models: [local]
optimizers: [fixed-demos]
demos: 4
calls_only: true
test_rows: 48
validation_rows: 2
