# Whether a larger model can write a better prompt for a small one.
name: teachers
tasks: [../datasets/music-club]
teacher: local/HuggingFaceTB/SmolLM3-3B
styles: [names]
models: [local]
optimizers: [none, labeled, gepa, mipro]
sizes: [60]
screen: off
validation_rows: 12
