# The paper's 4DF-3SSACN on ImageNet.
data: data/imagenet
generator: 4DF-3SSACN
recipe: paper
size: 256
width: 64
batch_size: 32
epochs: 20
