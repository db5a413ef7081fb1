"""LLVM code for the operations that differ between processors. `instruction_sets` chooses among them."""
