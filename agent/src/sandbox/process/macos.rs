//! What libproc says of a process. macOS offers less than Linux: see `docs/logs.md`.

use std::ffi::{CStr, OsString};
use std::io;
use std::mem::MaybeUninit;

use super::ProcessInfo;

const PROCESSES_MAX: usize = 32 * 1024;

#[expect(unsafe_code)]
pub fn process_info(pid: u32) -> io::Result<ProcessInfo> {
    let (mut info, size) = (
        MaybeUninit::<libc::proc_bsdinfo>::zeroed(),
        size_of::<libc::proc_bsdinfo>() as i32,
    );
    // SAFETY: the kernel writes at most `size` bytes, and any bytes are a valid `proc_bsdinfo`.
    let (written, info) = unsafe {
        (
            libc::proc_pidinfo(
                pid.cast_signed(),
                libc::PROC_PIDTBSDINFO,
                0,
                info.as_mut_ptr().cast(),
                size,
            ),
            info.assume_init(),
        )
    };
    if written != size {
        return Err(io::Error::last_os_error());
    }
    let name = info.pbi_comm.map(|byte| byte as u8);
    Ok(ProcessInfo {
        parent: info.pbi_ppid,
        start: info.pbi_start_tvsec * 100 + info.pbi_start_tvusec / 10_000,
        is_alive: info.pbi_status != libc::SZOMB,
        is_exiting: false,
        name: CStr::from_bytes_until_nul(&name)
            .map(CStr::to_string_lossy)
            .unwrap_or_default()
            .into_owned(),
    })
}

#[expect(unsafe_code)]
pub fn all() -> Vec<u32> {
    let mut pids = vec![0_u32; PROCESSES_MAX];
    // SAFETY: the kernel writes at most the given number of bytes.
    let count =
        unsafe { libc::proc_listallpids(pids.as_mut_ptr().cast(), size_of_val(&pids[..]) as i32) };
    pids.truncate(count.try_into().unwrap_or(0));
    pids
}

pub fn variable(_pid: u32, _name: &str) -> Option<OsString> {
    None
}

pub fn pending_signals(_pid: u32) -> Option<u64> {
    None
}

pub fn adopt_orphans() -> nix::Result<()> {
    Ok(())
}

pub fn end_with_parent() -> nix::Result<()> {
    Ok(())
}
