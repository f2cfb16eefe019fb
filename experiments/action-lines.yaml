# ACTION lines against JSON, after NDK-SDK's README. Only rows with labelled calls are tested.
# With a hosted model, remove validation_rows.
name: action-lines
tasks: [../datasets/shop]
styles:
  action: {kind: action}
  action with gate: {kind: action, gate: true}
  ask: {kind: ask}
  json: {kind: json}
  native: {kind: native}
optimizers: [fixed-demos]
calls_only: true
validation_rows: 2
