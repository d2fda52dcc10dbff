# The paper's 4SSACN-3DF on ImageNet.
data: data/imagenet
generator: 4SSACN-3DF
recipe: paper
size: 256
width: 64
batch_size: 32
epochs: 20
