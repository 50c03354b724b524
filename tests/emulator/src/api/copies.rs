//! Copies and fills.

use std::slice;

use super::devices::device_of;
use crate::{
    driver::{Handle, Home, Place, Work, lock, submit},
    error::{Result, ensure},
};

const DEFAULT_STREAM: Handle = 0;
const PAGEABLE: &str = "a copy of pageable memory";

fn queue(stream: Handle, bytes: usize, work: Work) -> Result {
    let stream = lock().stream(stream)?;
    if bytes == 0 { Ok(()) } else { submit(stream, work) }
}

fn wait(stream: Handle, call: &str) -> Result {
    let mut driver = lock();
    let stream = driver.stream(stream)?;
    driver.wait_for_stream(stream, Some(call))
}

fn is_pageable(host: *const u8, bytes: usize) -> Result<bool> {
    ensure!(bytes == 0 || !host.is_null(), InvalidValue, "the host pointer is null");
    Ok(bytes > 0 && lock().home(host as u64).is_none())
}

/// # Safety
/// `from` points to `bytes` bytes.
unsafe fn upload(to: u64, from: *const u8, bytes: usize, stream: Handle) -> Result {
    if !is_pageable(from, bytes)? {
        return queue(stream, bytes, Work::Copy { to, from: from as u64, bytes });
    }
    let stream = lock().stream(stream)?;
    // SAFETY: the caller's promise.
    Place::enter(stream, PAGEABLE, |place| place.upload(to, unsafe { slice::from_raw_parts(from, bytes) }))
}

/// # Safety
/// `to` points to room for `bytes` bytes.
unsafe fn download(to: *mut u8, from: u64, bytes: usize, stream: Handle) -> Result {
    if !is_pageable(to, bytes)? {
        return queue(stream, bytes, Work::Copy { to: to as u64, from, bytes });
    }
    let stream = lock().stream(stream)?;
    // SAFETY: the caller's promise. The bytes are only written.
    Place::enter(stream, PAGEABLE, |place| place.download(unsafe { slice::from_raw_parts_mut(to, bytes) }, from))
}

export! {
    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, bytes: usize, stream: Handle) {
        // SAFETY: the driver's contract.
        unsafe { upload(to, from, bytes, stream) }
    }

    fn cuMemcpyHtoD_v2(to: u64, from: *const u8, bytes: usize) {
        // SAFETY: the driver's contract.
        unsafe { upload(to, from, bytes, DEFAULT_STREAM) }?;
        wait(DEFAULT_STREAM, "cuMemcpyHtoD")
    }

    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: usize, stream: Handle) {
        // SAFETY: the driver's contract.
        unsafe { download(to, from, bytes, stream) }?;
        if is_pageable(to, bytes)? { wait(stream, "cuMemcpyDtoHAsync") } else { Ok(()) }
    }

    fn cuMemcpyDtoH_v2(to: *mut u8, from: u64, bytes: usize) {
        // SAFETY: the driver's contract.
        unsafe { download(to, from, bytes, DEFAULT_STREAM) }?;
        wait(DEFAULT_STREAM, "cuMemcpyDtoH")
    }

    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle) {
        queue(stream, bytes, Work::Copy { to, from, bytes })
    }

    fn cuMemcpyDtoD_v2(to: u64, from: u64, bytes: usize) {
        queue(DEFAULT_STREAM, bytes, Work::Copy { to, from, bytes })?;
        wait(DEFAULT_STREAM, "cuMemcpyDtoD")
    }

    fn cuMemcpyPeerAsync(to: u64, to_context: Handle, from: u64, from_context: Handle, bytes: usize, stream: Handle) {
        for (address, device) in [(to, device_of(to_context)?), (from, device_of(from_context)?)] {
            let is_there = bytes == 0 || lock().home(address) == Some(Home::Device(device));
            ensure!(is_there, IllegalAddress, "{address:#x} is not memory of device {device}");
        }
        let stream = lock().stream(stream)?;
        lock().invalidate_captures("a peer copy", |capturing, _, _| capturing == stream)?;
        if bytes == 0 { Ok(()) } else { submit(stream, Work::Copy { to, from, bytes }) }
    }

    fn cuMemsetD8Async(to: u64, value: u8, bytes: usize, stream: Handle) {
        queue(stream, bytes, Work::Fill { to, pattern: [value; 4], bytes })
    }

    fn cuMemsetD8_v2(to: u64, value: u8, bytes: usize) {
        queue(DEFAULT_STREAM, bytes, Work::Fill { to, pattern: [value; 4], bytes })
    }

    fn cuMemsetD32Async(to: u64, value: u32, count: usize, stream: Handle) {
        ensure!(to.is_multiple_of(4), InvalidValue, "{to:#x} is not aligned for 32-bit values");
        queue(stream, count, Work::Fill { to, pattern: value.to_le_bytes(), bytes: count.saturating_mul(4) })
    }
}
