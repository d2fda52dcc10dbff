# The paper's 7SSACN on CUB.
data: data/cub
generator: 7SSACN
recipe: paper
size: 256
width: 64
batch_size: 32
epochs: 500
