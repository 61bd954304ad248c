//! Raises an exception in a guest that is busy, so that its session keeps its variables.
//!
//! WASI has no signals. So this does what `PyThreadState_SetAsyncExc` would, in the guest's memory, by the table of
//! offsets that CPython keeps there for debuggers. A guest that has spoilt the table harms only itself.
#![expect(unsafe_code, reason = "a component's memory has no handle")]

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::Relaxed};

use wasmtime::component::__internal::{CanonicalAbiInfo, InstanceType, InterfaceType, LowerContext};
use wasmtime::component::{ComponentType, Lower};

/// The table's first two fields: its cookie, and the version 3.14.0.
const TABLE_START: &[u8; 16] = b"xdebugpy\xf0\x00\x0e\x03\0\0\0\0";
/// The places of fields in it, each of eight bytes.
const INTERPRETERS_HEAD: usize = 5;
const THREADS_HEAD: usize = 9;
const THREAD_ID: usize = 27;
const THREAD_STATUS: usize = 30;
const ASYNC_EXCEPTION_BIT: u32 = 1 << 3;

/// An argument that notes where the memory is, as it is passed. To the guest it is a zero.
#[derive(Clone, Default)]
pub struct Anchor(Arc<(AtomicPtr<u8>, AtomicUsize)>);

// SAFETY: it is laid out as a `u32` is.
unsafe impl ComponentType for Anchor {
    type Lower = <u32 as ComponentType>::Lower;
    const ABI: CanonicalAbiInfo = u32::ABI;

    fn typecheck(kind: &InterfaceType, types: &InstanceType<'_>) -> wasmtime::Result<()> {
        u32::typecheck(kind, types)
    }
}

// SAFETY: it is passed as a `u32` is.
unsafe impl Lower for Anchor {
    fn linear_lower_to_flat<T>(
        &self,
        context: &mut LowerContext<'_, T>,
        kind: InterfaceType,
        into: &mut MaybeUninit<Self::Lower>,
    ) -> wasmtime::Result<()> {
        let memory = context.as_slice_mut();
        self.0.1.store(memory.len(), Relaxed);
        self.0.0.store(memory.as_mut_ptr(), Relaxed);
        0u32.linear_lower_to_flat(context, kind, into)
    }

    fn linear_lower_to_memory<T>(
        &self,
        context: &mut LowerContext<'_, T>,
        kind: InterfaceType,
        offset: usize,
    ) -> wasmtime::Result<()> {
        0u32.linear_lower_to_memory(context, kind, offset)
    }
}

impl Anchor {
    /// `_guest` is the data of the store that it was passed to, which shows that the guest is paused.
    pub fn raise(&self, exception: u32, _guest: &mut super::instance::Guest) {
        let (start, length) = (self.0.0.load(Relaxed), self.0.1.load(Relaxed));
        if !start.is_null() {
            // SAFETY: while its store lives, the memory neither moves nor shrinks, and nothing else is using it.
            set_exception(unsafe { std::slice::from_raw_parts_mut(start, length) }, exception);
        }
    }
}

fn set_exception(memory: &mut [u8], exception: u32) -> Option<()> {
    let word = |at: usize| Some(u32::from_le_bytes(*memory.get(at..)?.first_chunk()?) as usize);
    let table = memchr::memmem::find(memory, TABLE_START)?;
    let offset = |field: usize| word(table + 8 * field);
    let interpreter = word(table + offset(INTERPRETERS_HEAD)?)?;
    let thread = word(interpreter + offset(THREADS_HEAD)?)?;
    // `async_exc` and `eval_breaker` are each just before a field that the table has.
    let before = |field| (thread + offset(field)?).checked_sub(4);
    let (pending, breaker) = (before(THREAD_ID)?, before(THREAD_STATUS)?);
    for (at, value) in [(pending, exception), (breaker, word(breaker)? as u32 | ASYNC_EXCEPTION_BIT)] {
        *memory.get_mut(at..)?.first_chunk_mut()? = value.to_le_bytes();
    }
    Some(())
}
