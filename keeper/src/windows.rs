//! The calls of Windows that the standard library lacks. A job holds a cell's limits and ends its processes.

use std::io;
use std::os::windows::io::{AsRawHandle, BorrowedHandle, FromRawHandle, OwnedHandle};
use std::ptr::{null, null_mut};
use std::time::Duration;

use windows_sys::Win32::Foundation::{FILETIME, HANDLE, INVALID_HANDLE_VALUE};
use windows_sys::Win32::System::Diagnostics::ToolHelp::*;
use windows_sys::Win32::System::JobObjects::*;
use windows_sys::Win32::System::Pipes::PeekNamedPipe;
use windows_sys::Win32::System::Threading::*;

/// Windows counts time in these.
const TICK_NANOSECONDS: u64 = 100;

fn check(result: i32) -> io::Result<()> {
    if result == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// # Safety
/// The handle must be new, or a sign of failure.
unsafe fn own(handle: HANDLE) -> io::Result<OwnedHandle> {
    check((!handle.is_null() && handle != INVALID_HANDLE_VALUE).into())?;
    // SAFETY: the caller's promise.
    Ok(unsafe { OwnedHandle::from_raw_handle(handle) })
}

/// Its processes are killed when it is dropped, or when this process dies.
pub struct Job(OwnedHandle);

impl Job {
    pub fn new() -> io::Result<Self> {
        // SAFETY: it takes neither attributes nor a name, and makes a new handle.
        let job = Job(unsafe { own(CreateJobObjectW(null(), null())) }?);
        job.set(JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default()).map(|()| job)
    }

    fn set(&self, mut limits: JOBOBJECT_EXTENDED_LIMIT_INFORMATION) -> io::Result<()> {
        limits.BasicLimitInformation.LimitFlags |=
            JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION;
        let (kind, size) = (JobObjectExtendedLimitInformation, size_of_val(&limits) as u32);
        // SAFETY: the structure is of that kind and size.
        check(unsafe { SetInformationJobObject(self.0.as_raw_handle(), kind, (&raw const limits).cast(), size) })
    }

    /// `time` is on a processor, from now on.
    pub fn limit(&self, memory_bytes: u64, processes: u32, time: Option<Duration>) -> io::Result<()> {
        let mut limits =
            JOBOBJECT_EXTENDED_LIMIT_INFORMATION { JobMemoryLimit: memory_bytes as usize, ..Default::default() };
        let basic = &mut limits.BasicLimitInformation;
        basic.LimitFlags = JOB_OBJECT_LIMIT_JOB_MEMORY
            | JOB_OBJECT_LIMIT_ACTIVE_PROCESS
            | time.map_or(0, |_| JOB_OBJECT_LIMIT_JOB_TIME);
        basic.ActiveProcessLimit = processes;
        basic.PerJobUserTimeLimit = time.map_or(0, |time| time.as_nanos() as i64 / TICK_NANOSECONDS as i64);
        self.set(limits)
    }

    /// By its handle.
    pub fn add(&self, process: usize) -> io::Result<()> {
        // SAFETY: Windows checks the handle.
        check(unsafe { AssignProcessToJobObject(self.0.as_raw_handle(), process as HANDLE) })
    }

    pub fn add_self(&self) -> io::Result<()> {
        // SAFETY: it only returns a constant.
        self.add(unsafe { GetCurrentProcess() } as usize)
    }

    pub fn kill(&self) {
        // SAFETY: the handle is a job's.
        unsafe { TerminateJobObject(self.0.as_raw_handle(), 1) };
    }

    /// Its time on a processor, and the most memory that one of its processes has had.
    pub fn usage(&self) -> (Duration, u64) {
        let (times, memory): (JOBOBJECT_BASIC_ACCOUNTING_INFORMATION, JOBOBJECT_EXTENDED_LIMIT_INFORMATION) =
            // SAFETY: each structure is of its kind.
            unsafe { (self.ask(JobObjectBasicAccountingInformation), self.ask(JobObjectExtendedLimitInformation)) };
        let ticks = (times.TotalUserTime + times.TotalKernelTime) as u64;
        (Duration::from_nanos(ticks * TICK_NANOSECONDS), memory.PeakProcessMemoryUsed as u64)
    }

    /// # Safety
    /// `T` must be the structure of that kind.
    unsafe fn ask<T: Default>(&self, kind: JOBOBJECTINFOCLASS) -> T {
        let mut facts = T::default();
        // SAFETY: the caller's promise.
        unsafe {
            QueryInformationJobObject(
                self.0.as_raw_handle(),
                kind,
                (&raw mut facts).cast(),
                size_of::<T>() as u32,
                null_mut(),
            )
        };
        facts
    }
}

/// How much can be read from a pipe without waiting. An error once it is empty and has no writer.
pub fn unread_bytes(pipe: BorrowedHandle) -> io::Result<usize> {
    let mut bytes = 0;
    // SAFETY: it is given no buffer, and one number to fill.
    check(unsafe { PeekNamedPipe(pipe.as_raw_handle(), null_mut(), 0, null_mut(), &mut bytes, null_mut()) })?;
    Ok(bytes as usize)
}

pub fn thread_time() -> Duration {
    let [mut created, mut ended, mut kernel, mut user] = [FILETIME::default(); 4];
    // SAFETY: it fills these four.
    unsafe { GetThreadTimes(GetCurrentThread(), &mut created, &mut ended, &mut kernel, &mut user) };
    let ticks = |time: FILETIME| u64::from(time.dwHighDateTime) << 32 | u64::from(time.dwLowDateTime);
    Duration::from_nanos((ticks(kernel) + ticks(user)) * TICK_NANOSECONDS)
}

/// The process that has started this one.
pub struct Parent(OwnedHandle);

impl Parent {
    pub fn find() -> io::Result<Self> {
        let mut entry = PROCESSENTRY32W { dwSize: size_of::<PROCESSENTRY32W>() as u32, ..Default::default() };
        // SAFETY: both handles are new, and the entry states its size.
        unsafe {
            let all = own(CreateToolhelp32Snapshot(TH32CS_SNAPPROCESS, 0))?;
            check(Process32FirstW(all.as_raw_handle(), &mut entry))?;
            while entry.th32ProcessID != std::process::id() {
                check(Process32NextW(all.as_raw_handle(), &mut entry))?;
            }
            own(OpenProcess(PROCESS_SYNCHRONIZE, 0, entry.th32ParentProcessID)).map(Parent)
        }
    }

    pub fn wait(self) {
        // SAFETY: the handle is open.
        unsafe { WaitForSingleObject(self.0.as_raw_handle(), INFINITE) };
    }
}
