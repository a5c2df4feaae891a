//! `sys!` and `try_sys!`, which make exactly the system call that a test names.

use std::ffi::CString;

/// Makes a system call, and returns its result or its negated errno.
macro_rules! try_sys {
    ($number:ident $(, $argument:expr)*) => {
        // SAFETY: each test passes what the call's manual asks for, or else means to be refused.
        match unsafe {
            libc::syscall(
                libc::$number
                $(, $crate::harness::syscall::SyscallArgument::word($argument))*
            )
        } {
            -1 => -i64::from(std::io::Error::last_os_error().raw_os_error().unwrap()),
            result => result,
        }
    };
}

/// Makes a system call that must succeed, and returns its result.
macro_rules! sys {
    ($number:ident $(, $argument:expr)*) => {{
        let result = try_sys!($number $(, $argument)*);
        assert!(
            result >= 0,
            "{} failed: {}",
            stringify!($number),
            std::io::Error::from_raw_os_error(-result as i32)
        );
        result
    }};
}

/// A value that can be passed in a register. Strings are copied to the heap and leaked.
pub trait SyscallArgument {
    fn word(self) -> usize;
}

macro_rules! integer_arguments {
    ($($type:ty),+) => {
        $(impl SyscallArgument for $type {
            fn word(self) -> usize {
                self as usize
            }
        })+
    };
}
integer_arguments!(i32, u32, i64, u64, usize);

impl SyscallArgument for &str {
    fn word(self) -> usize {
        CString::new(self).unwrap().into_raw() as usize
    }
}

impl<T> SyscallArgument for *const T {
    fn word(self) -> usize {
        self as usize
    }
}

impl<T> SyscallArgument for *mut T {
    fn word(self) -> usize {
        self as usize
    }
}
