//! The heap.

/// Every operation makes and drops matrices of megabytes, which the system allocator would map and fault in afresh.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Returns to the system what this thread has freed. A thread that goes on to wait would keep it for good.
pub fn give_back_freed_memory() {
    // SAFETY: it touches only memory that has been freed, and any thread may call it at any time.
    unsafe { libmimalloc_sys::mi_collect(true) };
}
