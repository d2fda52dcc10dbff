# The paper's 7DF on CUB.
data: data/cub
generator: 7DF
recipe: paper
size: 256
width: 64
batch_size: 32
epochs: 500
