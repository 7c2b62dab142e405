"""The intermediate representation: interned nodes, operations, affine analysis and traversals."""
