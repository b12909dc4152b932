//! Driver entry points for allocation, copies and fills.

use super::{DRIVER_FAULT, Driver, Error, Handle, Out, Outcome, put};
use crate::memory::Memory;
use crate::require;

#[derive(Clone)]
#[repr(C, align(4096))]
pub struct Page([u8; 4096]);

impl Driver {
    fn allocate(&mut self, out: Out<u64>, size: usize) -> Outcome {
        require!(size > 0, "an allocation of no bytes is invalid");
        put(out, self.gpu.memory.allocate(size).ok_or(Error::Status(2))?)
    }

    fn pin(&mut self, out: Out<usize>, size: usize) -> Outcome {
        self.enter()?;
        // Fresh pinned memory holds anything; these bytes are NaN in every floating-point format.
        let mut pages = vec![Page([0xff; 4096]); size.div_ceil(4096).max(1)];
        let address = pages.as_mut_ptr() as usize;
        self.pinned.insert(address, (size, pages));
        put(out, address)
    }

    /// Checks a host buffer as far as is possible: only pinned ones have known bounds.
    fn host(&self, address: u64, size: usize) -> Outcome<*mut u8> {
        require!(
            address != 0 && !Memory::is_device_address(address),
            "{address:#x} is not host memory"
        );
        let address = address as usize;
        if let Some((start, (length, pages))) = self.pinned.range(..=address).next_back() {
            let offset = address - start;
            require!(
                offset >= pages.len() * 4096 || offset + size <= *length,
                "out-of-bounds access to {size} bytes at offset {offset} of {length} pinned bytes"
            );
        }
        Ok(address as *mut u8)
    }

    /// # Safety
    /// `from` is a host buffer of `size` bytes.
    unsafe fn copy_in(&mut self, to: u64, from: u64, size: usize) -> Outcome {
        if size > 0 {
            let from = self.host(from, size)?;
            // SAFETY: by this function's contract.
            unsafe { from.copy_to(self.gpu.memory.write(to, size)?.as_mut_ptr(), size) };
            self.gpu.statistics.host_to_device_bytes += size;
        }
        Ok(())
    }

    /// # Safety
    /// `to` is a host buffer of `size` bytes.
    unsafe fn copy_out(&mut self, to: u64, from: u64, size: usize) -> Outcome {
        if size > 0 {
            let to = self.host(to, size)?;
            // SAFETY: by this function's contract.
            unsafe { to.copy_from(self.gpu.memory.read(from, size)?.as_ptr(), size) };
            self.gpu.statistics.device_to_host_bytes += size;
        }
        Ok(())
    }

    fn fill(&mut self, stream: Handle, address: u64, value: u8, count: usize) -> Outcome {
        self.enter_stream(stream)?;
        if count > 0 {
            self.gpu.memory.write(address, count)?.fill(value);
        }
        Ok(())
    }
}

entry_points! {
    fault = DRIVER_FAULT;

    fn cuMemGetInfo_v2(driver, free: Out<usize>, total: Out<usize>) {
        driver.enter()?;
        put(free, driver.gpu.memory.free_bytes())?;
        put(total, driver.gpu.settings.memory)
    }

    fn cuMemAlloc_v2(driver, address: Out<u64>, size: usize) {
        driver.enter()?;
        driver.allocate(address, size)
    }

    fn cuMemAllocAsync(driver, address: Out<u64>, size: usize, stream: Handle) {
        driver.enter_stream(stream)?;
        if size == 0 { put(address, 0) } else { driver.allocate(address, size) }
    }

    fn cuMemAllocManaged(_, _address: Out<u64>, _size: usize, _flags: u32) {
        Err("managed memory is not allowed".into())
    }

    fn cuMemFree_v2(driver, address: u64) {
        if address == 0 { Ok(()) } else { Ok(driver.gpu.memory.free(address)?) }
    }

    fn cuMemFreeAsync(driver, address: u64, _stream: Handle) {
        if address == 0 { Ok(()) } else { Ok(driver.gpu.memory.free(address)?) }
    }

    fn cuMemHostAlloc(driver, address: Out<usize>, size: usize, _flags: u32) {
        driver.pin(address, size)
    }

    fn cuMemFreeHost(driver, address: usize) {
        require!(driver.pinned.remove(&address).is_some(), "{address:#x} starts no pinned allocation");
        Ok(())
    }

    fn cuMemcpyHtoD_v2(driver, to: u64, from: u64, size: usize) {
        driver.enter()?;
        driver.synchronise()?;
        // SAFETY: the caller's buffer has `size` bytes.
        unsafe { driver.copy_in(to, from, size) }
    }

    fn cuMemcpyHtoDAsync_v2(driver, to: u64, from: u64, size: usize, stream: Handle) {
        driver.enter_stream(stream)?;
        // SAFETY: the caller's buffer has `size` bytes.
        unsafe { driver.copy_in(to, from, size) }
    }

    fn cuMemcpyDtoH_v2(driver, to: u64, from: u64, size: usize) {
        driver.enter()?;
        driver.synchronise()?;
        // SAFETY: the caller's buffer has `size` bytes.
        unsafe { driver.copy_out(to, from, size) }
    }

    fn cuMemcpyDtoHAsync_v2(driver, to: u64, from: u64, size: usize, stream: Handle) {
        driver.enter_stream(stream)?;
        // SAFETY: the caller's buffer has `size` bytes.
        unsafe { driver.copy_out(to, from, size) }
    }

    fn cuMemsetD8_v2(driver, address: u64, value: u8, count: usize) {
        driver.fill(0, address, value, count)
    }

    fn cuMemsetD8Async(driver, address: u64, value: u8, count: usize, stream: Handle) {
        driver.fill(stream, address, value, count)
    }
}
