# The paper's 4DF-3SSACN on COCO.
data: data/coco
generator: 4DF-3SSACN
recipe: paper
size: 256
width: 64
batch_size: 32
epochs: 500
