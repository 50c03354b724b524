//! Moves data between a warp's registers and memory, checking each lane's access.

use super::{
    Mask, Space, each_lane, lanes,
    memory::{Backing, Memory},
    shared::{ATOMIC_THREAD, Accessor},
    warp::Warp,
};
use crate::{
    driver::SET,
    error::{Error, Result, error},
    isa::{Access, Atomic},
    ptx::Type,
};

const SECTOR_BYTES: u64 = 32;

/// One instruction's access, for the lanes in `mask`.
struct Request<'a> {
    access: &'a Access,
    addresses: [u64; 32],
    mask: Mask,
    warp: Accessor,
    is_atomic: bool,
}

impl<'a> Request<'a> {
    #[inline(always)]
    fn new(access: &'a Access, warp: &Warp, mask: Mask) -> Self {
        let (bases, space) = (warp.registers.read_bits(access.address), access.space.base());
        // The small spaces have 32-bit addresses, whichever register holds them.
        let significant = if space == 0 { u64::MAX } else { u32::MAX as u64 };
        let addresses = lanes(|lane| bases[lane].wrapping_add(access.offset) & significant | space);
        Self { access, addresses, mask, warp: warp.accessor, is_atomic: false }
    }

    #[cold]
    fn blame(&self, lane: usize, error: Error) -> Error {
        error.within(format_args!("by thread {}", self.warp.first_thread + lane as u32))
    }
}

impl Memory<'_> {
    #[inline(always)]
    pub fn load(&mut self, access: &Access, warp: &mut Warp, mask: Mask) -> Result {
        let request = Request::new(access, warp, mask);
        self.transfer::<false>(&request)?;
        if self.is_traced {
            self.count_sectors(&request);
        }
        for (index, &register) in access.values.iter().enumerate() {
            match (access.element.bytes(), register.is_wide) {
                (4, false) => warp.registers.write(register, mask, &self.words[index]),
                _ => warp.registers.write_bits(register, mask, &self.element(access.element, index)),
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub fn load_parameter(&mut self, access: &Access, warp: &mut Warp, mask: Mask) -> Result {
        let start = access.offset as u32 as usize;
        let bytes = self.launch.parameters.get(start..start + access.bytes);
        let bytes =
            bytes.ok_or_else(|| error!(IllegalAddress, "out-of-bounds read at byte {start} of the parameters"))?;
        for (&register, bytes) in access.values.iter().zip(bytes.chunks(access.element.bytes())) {
            let value = bytes.iter().rev().fold(0, |value, &byte| value << 8 | byte as u64);
            warp.registers.write_bits(register, mask, &[access.element.extend(value); 32]);
        }
        Ok(())
    }

    /// Eight lanes name the rows of each 8 by 8 matrix, and four lanes receive each row.
    #[inline(always)]
    pub fn load_matrix(&mut self, access: &Access, transpose: bool, warp: &mut Warp) -> Result {
        self.transfer_bytes::<16, false>(&Request::new(access, warp, Mask::MAX >> (32 - 8 * access.values.len())))?;
        for (matrix, &register) in access.values.iter().enumerate() {
            let element =
                |row: usize, column: usize| self.words[column / 2][matrix * 8 + row] >> (column % 2 * 16) & 0xFFFF;
            let pairs = match transpose {
                true => lanes(|lane| element(lane % 4 * 2, lane / 4) | element(lane % 4 * 2 + 1, lane / 4) << 16),
                false => lanes(|lane| self.words[lane % 4][matrix * 8 + lane / 4]),
            };
            warp.registers.write(register, Mask::MAX, &pairs);
        }
        Ok(())
    }

    #[inline(always)]
    pub fn store(&mut self, access: &Access, warp: &Warp, mask: Mask) -> Result {
        for (index, &register) in access.values.iter().enumerate() {
            match (access.element.bytes(), register.is_wide) {
                (4, false) => self.words[index] = *warp.registers.read(register),
                _ => self.set_element(access.element, index, &warp.registers.read_bits(register)),
            }
        }
        let request = Request::new(access, warp, mask);
        if self.miscomputes && access.element == Type::F32 {
            for lane in each_lane(mask).filter(|&lane| Space::of(request.addresses[lane]) == Space::Global) {
                self.words.iter_mut().for_each(|words| words[lane] ^= 1 << 31);
            }
        }
        self.transfer::<true>(&request)
    }

    pub fn atomic(&mut self, atomic: &Atomic, warp: &mut Warp, mask: Mask) -> Result {
        let Atomic { access, combine, result } = atomic;
        let [first, second] =
            [0, 1].map(|index| access.values.get(index).map_or([0; 32], |&value| warp.registers.read_bits(value)));
        let mut request = Request { is_atomic: true, ..Request::new(access, warp, mask) };
        let mut previous = [0; 32];
        for lane in each_lane(mask) {
            request.mask = 1 << lane;
            self.transfer::<false>(&request)?;
            previous[lane] = access.element.truncate(self.words[0][lane] as u64 | (self.words[1][lane] as u64) << 32);
            let new = combine([previous[lane], first[lane], second[lane], 0]);
            (self.words[0][lane], self.words[1][lane]) = (new as u32, (new >> 32) as u32);
            self.transfer::<true>(&request)?;
        }
        if let Some(result) = *result {
            warp.registers.write_bits(result, mask, &previous);
        }
        Ok(())
    }

    /// Takes element number `index` out of each lane's words.
    #[inline(always)]
    fn element(&self, element: Type, index: usize) -> [u64; 32] {
        let (word, shift) = (index * element.bytes() / 4, index * element.bytes() % 4 * 8);
        let (low, high) = (&self.words[word], &self.words[(word + 1) % 8]);
        lanes(|lane| element.extend((low[lane] as u64 | (high[lane] as u64) << 32) >> shift))
    }

    /// Puts element number `index` after the earlier ones in each lane's words.
    #[inline(always)]
    fn set_element(&mut self, element: Type, index: usize, values: &[u64; 32]) {
        let (word, shift) = (index * element.bytes() / 4, index * element.bytes() % 4 * 8);
        self.words[word] = lanes(|lane| self.words[word][lane] & ((1 << shift) - 1) | (values[lane] as u32) << shift);
        if element.bits == 64 {
            self.words[word + 1] = lanes(|lane| (values[lane] >> 32) as u32);
        }
    }

    #[inline(always)]
    fn transfer<const WRITE: bool>(&mut self, request: &Request) -> Result {
        match request.access.bytes {
            1 => self.transfer_bytes::<1, WRITE>(request),
            2 => self.transfer_bytes::<2, WRITE>(request),
            4 => self.transfer_bytes::<4, WRITE>(request),
            8 => self.transfer_bytes::<8, WRITE>(request),
            16 => self.transfer_bytes::<16, WRITE>(request),
            _ => self.transfer_bytes::<32, WRITE>(request),
        }
    }

    #[inline(always)]
    fn transfer_bytes<const BYTES: usize, const WRITE: bool>(&mut self, request: &Request) -> Result {
        #[cfg(target_arch = "x86_64")]
        if super::has_avx2() {
            // Kept out of line, so that each of these loops has the processor's registers to itself.
            #[inline(never)]
            #[target_feature(enable = "avx2,fma,bmi1,bmi2")]
            fn with_avx2<const BYTES: usize, const WRITE: bool>(memory: &mut Memory, request: &Request) -> Result {
                memory.transfer_lanes::<BYTES, WRITE>(request)
            }
            // SAFETY: the processor has the features.
            return unsafe { with_avx2::<BYTES, WRITE>(self, request) };
        }
        #[inline(never)]
        fn portable<const BYTES: usize, const WRITE: bool>(memory: &mut Memory, request: &Request) -> Result {
            memory.transfer_lanes::<BYTES, WRITE>(request)
        }
        portable::<BYTES, WRITE>(self, request)
    }

    /// Moves `BYTES` bytes for each lane between `words` and memory.
    #[inline(always)]
    fn transfer_lanes<const BYTES: usize, const WRITE: bool>(&mut self, request: &Request) -> Result {
        let site_index = 2 * request.access.site + WRITE as usize;
        let mut site = self.sites[site_index];
        for lane in each_lane(request.mask) {
            let address = request.addresses[lane];
            let mut offset = address.wrapping_sub(site.region.base) as usize;
            if offset >= site.region.bytes.saturating_sub(BYTES - 1) || !address.is_multiple_of(BYTES as u64) {
                let found = self.relocate(site, request.access.space, address, BYTES, WRITE);
                site = found.map_err(|error| request.blame(lane, error))?;
                offset = (address - site.region.base) as usize;
            }
            let thread = request.warp.first_thread + lane as u32;
            let place: *mut u8 = match site.region.backing {
                Backing::Global { data, is_set, .. } => {
                    (site.lowest, site.highest) = (site.lowest.min(offset), site.highest.max(offset));
                    // SAFETY: the access is inside the allocation, which has a flag for each byte.
                    let flags = unsafe { &mut *is_set.add(offset).cast::<[u8; BYTES]>() };
                    if WRITE {
                        *flags = [SET; BYTES];
                    } else if *flags != [SET; BYTES] {
                        return Err(request.blame(lane, uninitialised(flags, offset, site.region.bytes)));
                    }
                    data.wrapping_add(offset)
                }
                Backing::Shared { start } => {
                    let thread = if request.is_atomic { ATOMIC_THREAD } else { thread };
                    if !self.shared.record::<BYTES, WRITE>(start + offset, thread, request.warp) {
                        return Err(
                            request.blame(lane, self.shared.explain(start, offset, WRITE, thread, request.warp))
                        );
                    }
                    self.shared.bytes.as_mut_ptr().wrapping_add(start + offset)
                }
                Backing::Local => self.local.as_mut_ptr().wrapping_add(thread as usize * site.region.bytes + offset),
                Backing::Parameter => self.launch.parameters.as_ptr().wrapping_add(offset).cast_mut(),
            };
            for word in 0..BYTES.div_ceil(4) {
                let mut bytes = if WRITE { self.words[word][lane].to_le_bytes() } else { [0; 4] };
                let (place, count) = (place.wrapping_add(4 * word), BYTES.min(4));
                if WRITE {
                    // SAFETY: the access is inside its region, and `relocate` lets no write reach the parameters.
                    unsafe { place.copy_from_nonoverlapping(bytes.as_ptr(), count) };
                } else {
                    // SAFETY: the access is inside its region.
                    unsafe { place.copy_to_nonoverlapping(bytes.as_mut_ptr(), count) };
                    self.words[word][lane] = u32::from_le_bytes(bytes);
                }
            }
        }
        self.sites[site_index] = site;
        Ok(())
    }

    /// Counts what a load requests from each allocation: lanes that fall in one sector share it.
    fn count_sectors(&mut self, request: &Request) {
        if !matches!(request.access.space, Space::Global | Space::Generic) {
            return;
        }
        for used in self.allocations.iter_mut().filter(|used| !used.is_write) {
            let (mut sectors, mut count) = ([0; 32], 0);
            for address in each_lane(request.mask).map(|lane| request.addresses[lane]) {
                if used.allocation.holds(address) {
                    used.bytes_loaded += request.access.bytes;
                    if !sectors[..count].iter().rev().any(|&sector| sector == address / SECTOR_BYTES) {
                        sectors[count] = address / SECTOR_BYTES;
                        count += 1;
                    }
                }
            }
            used.sector_bytes += count * SECTOR_BYTES as usize;
        }
    }
}

#[cold]
fn uninitialised(flags: &[u8], offset: usize, size: usize) -> Error {
    let byte = offset + flags.iter().take_while(|&&flag| flag == SET).count();
    error!(LaunchFailed, "read of uninitialised global memory at byte {byte} of an allocation ({size} bytes)")
}
