//! Copies and fills.

use std::slice;

use super::devices::device_of;
use crate::{
    driver::{Handle, Home, Place, Work, lock, submit},
    error::{Result, ensure},
};

const PAGEABLE: &str = "a copy of pageable memory";

fn queue(stream: Handle, bytes: usize, work: Work) -> Result {
    let stream = lock().stream(stream)?;
    if bytes == 0 { Ok(()) } else { submit(stream, work) }
}

fn is_pageable(host: *const u8, bytes: usize) -> Result<bool> {
    ensure!(bytes == 0 || !host.is_null(), InvalidValue, "the host pointer is null");
    Ok(bytes > 0 && lock().home(host as u64).is_none())
}

export! {
    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, bytes: usize, stream: Handle) {
        if !is_pageable(from, bytes)? {
            return queue(stream, bytes, Work::Copy { to, from: from as u64, bytes });
        }
        let stream = lock().stream(stream)?;
        // SAFETY: the driver's contract.
        Place::enter(stream, PAGEABLE, |place| place.upload(to, unsafe { slice::from_raw_parts(from, bytes) }))
    }

    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: usize, stream: Handle) {
        if !is_pageable(to, bytes)? {
            return queue(stream, bytes, Work::Copy { to: to as u64, from, bytes });
        }
        let stream = lock().stream(stream)?;
        // SAFETY: the driver's contract. The bytes are only written.
        Place::enter(stream, PAGEABLE, |place| place.download(unsafe { slice::from_raw_parts_mut(to, bytes) }, from))?;
        lock().wait_for_stream(stream, "cuMemcpyDtoHAsync")
    }

    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle) {
        queue(stream, bytes, Work::Copy { to, from, bytes })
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

    fn cuMemsetD32Async(to: u64, value: u32, count: usize, stream: Handle) {
        ensure!(to.is_multiple_of(4), InvalidValue, "{to:#x} is not aligned for 32-bit values");
        queue(stream, count, Work::Fill { to, pattern: value.to_le_bytes(), bytes: count.saturating_mul(4) })
    }
}
