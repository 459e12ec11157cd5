"""What tests ask of followers, which import it by its name."""


def weight_bytes(decoder):
    matrices = [decoder.embedding, *(product.matrix for product in decoder.products())]
    return sum(matrix.data.nbytes for matrix in {id(matrix): matrix for matrix in matrices}.values())
