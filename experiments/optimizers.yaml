# Which optimizer pays at which number of rows. Those that need a teacher are in teachers.yaml.
name: optimizers
tasks: [../datasets/music-club]
styles: [names]
models: [local]
optimizers: [none, labeled, knn]
sizes: [20, 60]
screen: off
validation_rows: 12
