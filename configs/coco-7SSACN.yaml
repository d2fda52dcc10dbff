# The paper's 7SSACN on COCO.
data: data/coco
generator: 7SSACN
recipe: paper
size: 256
width: 64
batch_size: 32
epochs: 500
