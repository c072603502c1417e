steps: 10
lr: 0.01
nodes: 1
