//! Reading a SQLite database that another program writes, and that may be hostile.
//!
//! Left to itself, SQLite opens files by name, follows links, takes locks and creates a `-shm`
//! file. So it gets a virtual file system (VFS) that can only read two files which are open
//! already. It then indexes the write-ahead log (WAL) in its own memory.
#![expect(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::ptr;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use rusqlite::config::DbConfig;
use rusqlite::limits::Limit;
use rusqlite::{Connection, OpenFlags, ffi};

use crate::source::logs::file::version;
use crate::source::logs::reader::LINE_MAX;

const VFS_NAME: &CStr = c"sandtrail-read-only";
const MAGIC: &[u8; 16] = b"SQLite format 3\0";
const TIME_MAX: Duration = Duration::from_secs(5);
/// The schema is parsed into memory, so it must be read within this many bytes.
const SCHEMA_BYTES_MAX: usize = 1 << 20;
const WAL_BYTES_MAX: u64 = 1 << 30;

pub struct DatabaseFiles {
    pub database: File,
    pub wal: Option<File>,
}

/// What the VFS serves on this thread.
struct ServedFiles {
    files: Arc<DatabaseFiles>,
    deadline: Instant,
    bytes_left: usize,
}

thread_local! {
    static SERVED: RefCell<Option<ServedFiles>> = const { RefCell::new(None) };
}

pub fn is_database(path: &Path) -> bool {
    let mut start = [0; MAGIC.len()];
    let read = File::open(path).and_then(|file| file.read_exact_at(&mut start, 0));
    read.is_ok() && start == *MAGIC
}

impl DatabaseFiles {
    /// Changes when pages that a reader may need are overwritten: by a checkpoint, or when the WAL
    /// starts again. No lock prevents that, so a read counts only if this stayed the same.
    pub fn generation(&self) -> io::Result<impl PartialEq + use<>> {
        let mut wal_header = [0; 32];
        if let Some(wal) = &self.wal {
            wal.read_at(&mut wal_header, 0)?;
        }
        Ok((version(&self.database.metadata()?), wal_header))
    }
}

/// Runs `read` on the last state that was committed.
pub fn query<T>(
    files: &Arc<DatabaseFiles>,
    read: impl FnOnce(&Connection) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    if let Some(wal) = &files.wal {
        let is_small = wal.metadata()?.len() <= WAL_BYTES_MAX;
        anyhow::ensure!(is_small, "its write-ahead log is larger than 1 GiB");
    }
    let deadline = Instant::now() + TIME_MAX;
    SERVED.set(Some(ServedFiles {
        files: files.clone(),
        deadline,
        bytes_left: usize::MAX,
    }));
    let result = connect(deadline).and_then(|connection| read(&connection));
    SERVED.set(None);
    if result.is_err() && Instant::now() > deadline {
        anyhow::bail!("one read took more than {} s", TIME_MAX.as_secs());
    }
    result
}

fn connect(deadline: Instant) -> anyhow::Result<Connection> {
    register_vfs();
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let mut connection = Connection::open_with_flags_and_vfs("/database", flags, VFS_NAME)?;
    for (option, is_on) in [
        (DbConfig::SQLITE_DBCONFIG_DEFENSIVE, true),
        (DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true),
        (DbConfig::SQLITE_DBCONFIG_TRUSTED_SCHEMA, false),
        (DbConfig::SQLITE_DBCONFIG_ENABLE_VIEW, false),
        (DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, false),
    ] {
        connection.set_db_config(option, is_on)?;
    }
    // SAFETY: the handle is that of an open connection, and a null list keeps no module.
    unsafe { ffi::sqlite3_drop_modules(connection.handle(), ptr::null_mut()) };
    connection.set_limit(Limit::SQLITE_LIMIT_LENGTH, LINE_MAX as i32)?;
    connection.set_limit(Limit::SQLITE_LIMIT_SQL_LENGTH, 64 * 1024)?;
    connection.set_limit(Limit::SQLITE_LIMIT_EXPR_DEPTH, 32)?;
    connection.set_limit(Limit::SQLITE_LIMIT_COLUMN, 128)?;
    connection.progress_handler(100, Some(move || Instant::now() > deadline))?;
    // The exclusive mode needs no `-shm` file. Its locks reach only the VFS, which ignores them.
    connection.execute_batch(
        "PRAGMA locking_mode = EXCLUSIVE; PRAGMA cell_size_check = ON; PRAGMA schema_version",
    )?;
    limit_bytes(SCHEMA_BYTES_MAX);
    connection.prepare("SELECT 1 FROM sqlite_schema")?;
    limit_bytes(usize::MAX);
    Ok(connection)
}

/// Whether the database has a table of this name that holds only stored values. A generated column
/// would run the writer's own expression.
pub fn has_plain_table(connection: &Connection, table: &str) -> rusqlite::Result<bool> {
    let mut kinds = Vec::<i64>::new();
    connection.pragma(None, "table_xinfo", table, |column| {
        kinds.push(column.get("hidden")?);
        Ok(())
    })?;
    Ok(!kinds.is_empty() && kinds.iter().all(|kind| *kind == 0))
}

fn limit_bytes(count: usize) {
    SERVED.with_borrow_mut(|served| {
        if let Some(served) = served {
            served.bytes_left = count;
        }
    });
}

fn register_vfs() {
    static REGISTERED: Once = Once::new();
    // SAFETY: the default VFS is static, and only lends its clock and its randomness. The new one
    // is leaked, so it outlives every connection.
    REGISTERED.call_once(|| unsafe {
        let Some(default) = ffi::sqlite3_vfs_find(ptr::null()).as_ref() else {
            return;
        };
        let vfs = ffi::sqlite3_vfs {
            szOsFile: size_of::<VfsFile>() as c_int,
            pNext: ptr::null_mut(),
            zName: VFS_NAME.as_ptr(),
            xOpen: Some(open),
            xDelete: Some(delete),
            xAccess: Some(access),
            xFullPathname: Some(full_path),
            ..*default
        };
        ffi::sqlite3_vfs_register(Box::leak(Box::new(vfs)), 0);
    });
}

#[repr(C)]
struct VfsFile {
    base: ffi::sqlite3_file,
    is_wal: bool,
}

static METHODS: ffi::sqlite3_io_methods = ffi::sqlite3_io_methods {
    iVersion: 1,
    xClose: Some(zero),
    xRead: Some(read),
    xWrite: Some(write),
    xTruncate: Some(truncate),
    xSync: Some(ignore),
    xFileSize: Some(size),
    xLock: Some(ignore),
    xUnlock: Some(ignore),
    xCheckReservedLock: Some(is_reserved),
    xFileControl: Some(control),
    xSectorSize: Some(zero),
    xDeviceCharacteristics: Some(zero),
    xShmMap: None,
    xShmLock: None,
    xShmBarrier: None,
    xShmUnmap: None,
    xFetch: None,
    xUnfetch: None,
};

impl ServedFiles {
    fn file(&self, is_wal: bool) -> Option<&File> {
        if is_wal {
            self.files.wal.as_ref()
        } else {
            Some(&self.files.database)
        }
    }

    /// A WAL that does not exist reads as an empty one.
    fn read(&mut self, is_wal: bool, buffer: &mut [u8], offset: u64) -> c_int {
        if buffer.len() > self.bytes_left || Instant::now() > self.deadline {
            return ffi::SQLITE_IOERR_READ;
        }
        self.bytes_left -= buffer.len();
        let file = self.file(is_wal);
        match file.map_or(Ok(0), |file| file.read_at(buffer, offset)) {
            Ok(len) if len == buffer.len() => ffi::SQLITE_OK,
            Ok(_) => ffi::SQLITE_IOERR_SHORT_READ,
            Err(_) => ffi::SQLITE_IOERR_READ,
        }
    }

    fn size(&self, is_wal: bool) -> Option<i64> {
        let Some(file) = self.file(is_wal) else {
            return Some(0);
        };
        file.metadata().ok()?.len().try_into().ok()
    }
}

unsafe extern "C" fn open(
    _: *mut ffi::sqlite3_vfs,
    _: *const c_char,
    file: *mut ffi::sqlite3_file,
    flags: c_int,
    granted: *mut c_int,
) -> c_int {
    let is_served = flags & (ffi::SQLITE_OPEN_MAIN_DB | ffi::SQLITE_OPEN_WAL) != 0;
    let opened = VfsFile {
        base: ffi::sqlite3_file {
            pMethods: if is_served { &METHODS } else { ptr::null() },
        },
        is_wal: flags & ffi::SQLITE_OPEN_WAL != 0,
    };
    // SAFETY: SQLite gives `szOsFile` aligned bytes, and `granted` is null or writable.
    unsafe {
        file.cast::<VfsFile>().write(opened);
        if !granted.is_null() {
            granted.write(ffi::SQLITE_OPEN_READONLY);
        }
    }
    if is_served {
        ffi::SQLITE_OK
    } else {
        ffi::SQLITE_CANTOPEN
    }
}

/// No file exists by name. SQLite still opens the WAL, if the database's header asks for one.
unsafe extern "C" fn access(
    _: *mut ffi::sqlite3_vfs,
    _: *const c_char,
    _: c_int,
    exists: *mut c_int,
) -> c_int {
    // SAFETY: SQLite gives a place for the answer.
    unsafe { exists.write(0) };
    ffi::SQLITE_OK
}

unsafe extern "C" fn full_path(
    _: *mut ffi::sqlite3_vfs,
    name: *const c_char,
    capacity: c_int,
    path: *mut c_char,
) -> c_int {
    // SAFETY: `name` is a C string, and `path` has room for `capacity` bytes.
    unsafe { ffi::sqlite3_snprintf(capacity, path, c"%s".as_ptr(), name) };
    ffi::SQLITE_OK
}

unsafe extern "C" fn read(
    file: *mut ffi::sqlite3_file,
    buffer: *mut c_void,
    len: c_int,
    offset: i64,
) -> c_int {
    let (Ok(len), Ok(offset)) = (usize::try_from(len), u64::try_from(offset)) else {
        return ffi::SQLITE_IOERR_READ;
    };
    // SAFETY: `open` made `file`, and `buffer` has room for `len` bytes. They are zeroed first,
    // which initialises them, and is what SQLite expects after a short read.
    let (is_wal, buffer) = unsafe {
        buffer.cast::<u8>().write_bytes(0, len);
        (
            (*file.cast::<VfsFile>()).is_wal,
            std::slice::from_raw_parts_mut(buffer.cast::<u8>(), len),
        )
    };
    SERVED.with_borrow_mut(|served| match served {
        Some(served) => served.read(is_wal, buffer, offset),
        None => ffi::SQLITE_IOERR_READ,
    })
}

unsafe extern "C" fn size(file: *mut ffi::sqlite3_file, size: *mut i64) -> c_int {
    // SAFETY: `open` made `file`.
    let is_wal = unsafe { (*file.cast::<VfsFile>()).is_wal };
    let Some(len) = SERVED.with_borrow(|served| served.as_ref()?.size(is_wal)) else {
        return ffi::SQLITE_IOERR_FSTAT;
    };
    // SAFETY: SQLite gives a place for the answer.
    unsafe { size.write(len) };
    ffi::SQLITE_OK
}

unsafe extern "C" fn is_reserved(_: *mut ffi::sqlite3_file, answer: *mut c_int) -> c_int {
    // SAFETY: SQLite gives a place for the answer.
    unsafe { answer.write(0) };
    ffi::SQLITE_OK
}

extern "C" fn delete(_: *mut ffi::sqlite3_vfs, _: *const c_char, _: c_int) -> c_int {
    ffi::SQLITE_READONLY
}

extern "C" fn write(_: *mut ffi::sqlite3_file, _: *const c_void, _: c_int, _: i64) -> c_int {
    ffi::SQLITE_READONLY
}

extern "C" fn truncate(_: *mut ffi::sqlite3_file, _: i64) -> c_int {
    ffi::SQLITE_READONLY
}

extern "C" fn control(_: *mut ffi::sqlite3_file, _: c_int, _: *mut c_void) -> c_int {
    ffi::SQLITE_NOTFOUND
}

extern "C" fn ignore(_: *mut ffi::sqlite3_file, _: c_int) -> c_int {
    ffi::SQLITE_OK
}

/// Success, the default sector size, and no special properties.
extern "C" fn zero(_: *mut ffi::sqlite3_file) -> c_int {
    0
}
