"""CPU kernels: vector code that LLVM compiles once for this processor, and that runs on threads without the GIL."""
