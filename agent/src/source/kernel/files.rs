//! Translates records about files into events.

use std::sync::Arc;

use sandtrail_common::kernel::{Op, SyscallInfo, Tag, open_flags, part, quirks};

use super::path::{RawPath, UnresolvedPath};
use super::record::{ProbeRecord, RecordPart};
use super::symlinks::{self, ResolveContext, SymlinkCache};
use crate::event::text::Encoding;
use crate::event::{Access, Event, File, Kind, Owner};
use crate::model::paths::PathClass;

/// The probes could not read an operand, so no event can be made.
pub struct UnreadableOperand;

pub struct FileTranslator {
    /// A cache of one entry: a program often opens the same path many times.
    last: LastOpen,
    links: SymlinkCache,
}

/// The path of the last open as the probes sent it, and what it translated to.
#[derive(Default)]
struct LastOpen {
    bytes: Vec<u8>,
    flags: u8,
    translated: Option<(File, PathClass)>,
}

impl FileTranslator {
    pub fn new() -> FileTranslator {
        FileTranslator {
            last: Default::default(),
            links: SymlinkCache::new(256),
        }
    }

    /// An open that the kernel resolved. `template` has the event's time and process.
    pub fn on_open(&mut self, walk: RecordPart, flags: u8, template: Event, out: &mut Vec<Event>) {
        let last = &mut self.last;
        if last.bytes != walk.bytes || last.flags != walk.flags {
            walk.bytes.clone_into(&mut last.bytes);
            last.flags = walk.flags;
            last.translated = None;
        }
        let find = || {
            let file = file_detail(&RawPath::from_walk(walk), None);
            let class = PathClass::of(&file.path);
            (file, class)
        };
        let (file, class) = last.translated.get_or_insert_with(find).clone();
        push_open_events(file, class, flags, 0, template, out);
    }

    /// Handles a system call that names its files. `template` has the time, process and error.
    pub fn on_syscall(
        &mut self,
        record: &ProbeRecord,
        op: Op,
        syscall: SyscallInfo,
        template: Event,
        out: &mut Vec<Event>,
    ) -> Result<(), UnreadableOperand> {
        if op == Op::Open {
            return self.on_open_by_name(record, syscall, template, out);
        }
        let Some((kind, file)) = self.describe_change(record, op, syscall, &template)? else {
            return Ok(());
        };
        if record.errno() == 0 {
            self.update_symlinks(record, op, &file)?;
        }
        // Programs often delete a file or create a folder without checking first.
        let changed_nothing = matches!(
            (op, record.errno()),
            (Op::Mkdir, libc::EEXIST) | (Op::Delete, libc::ENOENT)
        );
        let routine = changed_nothing && PathClass::of(&file.path) != PathClass::Sensitive;
        out.push(Event {
            kind,
            file: Some(file),
            routine,
            ..template
        });
        Ok(())
    }

    /// Handles an open that failed, or whose descriptor the probes could not read.
    fn on_open_by_name(
        &self,
        record: &ProbeRecord,
        syscall: SyscallInfo,
        template: Event,
        out: &mut Vec<Event>,
    ) -> Result<(), UnreadableOperand> {
        let flags = if syscall.quirks & quirks::CREAT == 0 {
            syscall.flags as i32
        } else {
            libc::O_WRONLY
        };
        if flags & libc::O_PATH != 0 {
            return Ok(());
        }
        let path = self.resolve(record, &template, Tag::Name, flags & libc::O_NOFOLLOW == 0)?;
        let file = file_detail(&path, None);
        let class = PathClass::of(&file.path);
        let errno = record.errno();
        push_open_events(
            file,
            class,
            flags_from_request(flags, errno),
            errno,
            template,
            out,
        );
        Ok(())
    }

    /// The kind and the file of a system call that changes a file. `None` if it is not recorded.
    fn describe_change(
        &self,
        record: &ProbeRecord,
        op: Op,
        syscall: SyscallInfo,
        template: &Event,
    ) -> Result<Option<(Kind, File)>, UnreadableOperand> {
        let flags = syscall.flags as i32;
        let follows =
            syscall.quirks & quirks::NO_FOLLOW == 0 && flags & libc::AT_SYMLINK_NOFOLLOW == 0;
        let first = |follow: bool| self.resolve(record, template, Tag::Name, follow);
        let first_file = |follow: bool| Ok(file_detail(&first(follow)?, None));
        let is_done = record.errno() == 0;
        let is_folder = |path: &RawPath| is_done && self.is_folder(path, record, template);
        let file_or_folder = || {
            first(follows).map(|path| File {
                folder: is_folder(&path),
                ..file_detail(&path, None)
            })
        };
        let second = || self.resolve(record, template, Tag::ToName, false);
        let mode = Some(format!("{:04o}", syscall.value & 0o7777).into());
        let change = match op {
            Op::Delete => {
                let folder = syscall.quirks & quirks::RMDIR != 0 || flags & libc::AT_REMOVEDIR != 0;
                (
                    Kind::FileDelete,
                    File {
                        folder,
                        ..first_file(false)?
                    },
                )
            }
            Op::Mkdir => (
                Kind::FileMkdir,
                File {
                    mode,
                    ..first_file(false)?
                },
            ),
            Op::Mknod => (
                Kind::FileMknod,
                File {
                    mode,
                    ..first_file(false)?
                },
            ),
            Op::Truncate => (Kind::FileTruncate, first_file(true)?),
            Op::Chmod => (
                Kind::FileChmod,
                File {
                    mode,
                    ..file_or_folder()?
                },
            ),
            Op::Chown => (
                Kind::FileChown,
                File {
                    owner: Some(owner(syscall)),
                    ..file_or_folder()?
                },
            ),
            Op::Xattr if text(record, Tag::ToName)?.starts_with(b"system.posix_acl_") => {
                (Kind::FileChmod, file_or_folder()?)
            }
            Op::Rename => {
                let to = second()?;
                let file = File {
                    exchanged: syscall.flags & libc::RENAME_EXCHANGE != 0,
                    replaced: (is_done && syscall.flags & libc::RENAME_NOREPLACE != 0)
                        .then_some(false),
                    folder: is_folder(&to),
                    ..file_detail(&first(false)?, Some(&to))
                };
                (Kind::FileRename, file)
            }
            Op::Link => {
                let target = first(flags & libc::AT_SYMLINK_FOLLOW != 0)?;
                (
                    Kind::FileLink,
                    File {
                        symbolic: Some(false),
                        ..file_detail(&target, Some(&second()?))
                    },
                )
            }
            Op::Symlink => {
                let link = second()?;
                let target = link.clone().join(b"..").join(text(record, Tag::Name)?);
                (
                    Kind::FileLink,
                    File {
                        symbolic: Some(true),
                        ..file_detail(&target, Some(&link))
                    },
                )
            }
            _ => return Ok(None),
        };
        Ok(Some(change))
    }

    /// The probes know this of a descriptor. A name must be looked up.
    fn is_folder(&self, path: &RawPath, record: &ProbeRecord, template: &Event) -> bool {
        match (record.part(Tag::Name), record.part(Tag::Base)) {
            (None, Some(descriptor)) => descriptor.has(part::FOLDER),
            _ => symlinks::is_folder(path, self.context(record, template)),
        }
    }

    /// Updates the cache of symbolic links after a system call that succeeded.
    fn update_symlinks(
        &mut self,
        record: &ProbeRecord,
        op: Op,
        file: &File,
    ) -> Result<(), UnreadableOperand> {
        let path = file.path.as_bytes();
        match (op, &file.to) {
            (Op::Symlink, Some(link)) => {
                let target = text(record, Tag::Name)?;
                self.links.insert(link.as_bytes().into(), target.into());
            }
            (Op::Delete, _) => {
                self.links.remove(&path.into());
            }
            // It may have been a folder with links in it.
            (Op::Rename, Some(to)) => {
                self.links
                    .retain(|link| !link.starts_with(path) && !link.starts_with(to.as_bytes()));
            }
            _ => {}
        }
        Ok(())
    }

    /// The absolute path of the name under `tag`.
    pub fn resolve(
        &self,
        record: &ProbeRecord,
        event: &Event,
        tag: Tag,
        follow_last: bool,
    ) -> Result<RawPath, UnreadableOperand> {
        let base = if tag == Tag::Name {
            Tag::Base
        } else {
            Tag::ToBase
        };
        let name = UnresolvedPath::from_record(record, tag, base).ok_or(UnreadableOperand)?;
        Ok(self.follow(&name, record, event, follow_last))
    }

    pub fn follow(
        &self,
        name: &UnresolvedPath,
        record: &ProbeRecord,
        event: &Event,
        follow_last: bool,
    ) -> RawPath {
        // Most of a build's calls look for files that are not there, and those must stay cheap.
        if record.errno() == libc::ENOENT {
            return name.lexical();
        }
        symlinks::resolve(name, follow_last, self.context(record, event))
    }

    fn context(&self, record: &ProbeRecord, event: &Event) -> ResolveContext<'_> {
        ResolveContext {
            pid: record.header.pid,
            root: record.value(Tag::Root),
            time: event.time,
            links: &self.links,
        }
    }
}

fn push_open_events(
    file: File,
    class: PathClass,
    flags: u8,
    errno: i32,
    template: Event,
    out: &mut Vec<Event>,
) {
    let access = match flags & (open_flags::READ | open_flags::WRITE) {
        open_flags::READ => Access::Read,
        open_flags::WRITE => Access::Write,
        _ => Access::ReadWrite,
    };
    let created = flags & open_flags::CREATED != 0;
    let emptied = flags & open_flags::TRUNCATED != 0 && !created && class != PathClass::Sink;
    // A read-only open that truncates also gets a truncate event, or the change would be hidden
    // among the reads.
    let truncation = (emptied && access == Access::Read).then(|| Event {
        kind: Kind::FileTruncate,
        file: Some(file.clone()),
        ..template.clone()
    });
    let routine = class.is_routine(access != Access::Read || created, errno);
    out.push(Event {
        kind: Kind::FileOpen,
        file: Some(File {
            access: Some(access),
            created,
            emptied,
            ..file
        }),
        routine,
        ..template
    });
    out.extend(truncation);
}

/// The `open_flags` bits that follow from the flags of `open` alone.
pub fn flags_from_request(flags: i32, errno: i32) -> u8 {
    let mut bits = match flags & libc::O_ACCMODE {
        libc::O_RDONLY => open_flags::READ,
        libc::O_WRONLY => open_flags::WRITE,
        _ => open_flags::READ | open_flags::WRITE,
    };
    let must_create = libc::O_CREAT | libc::O_EXCL;
    if errno == 0 && flags & must_create == must_create {
        bits |= open_flags::CREATED;
    }
    if errno == 0 && flags & libc::O_TRUNC != 0 {
        bits |= open_flags::TRUNCATED;
    }
    bits
}

fn file_detail(path: &RawPath, to: Option<&RawPath>) -> File {
    if let (Ok(text), None) = (str::from_utf8(&path.bytes), to) {
        return File {
            path: text.into(),
            truncated: path.truncated,
            ..File::default()
        };
    }
    let encoding = Encoding::for_all([path].into_iter().chain(to).map(|path| &path.bytes[..]));
    let text = |path: &RawPath| Arc::from(encoding.text(&path.bytes));
    let truncated = path.truncated || to.is_some_and(|to| to.truncated);
    File {
        path: text(path),
        to: to.map(text),
        truncated,
        escaped: encoding.escaped,
        ..File::default()
    }
}

fn text<'a>(record: &ProbeRecord<'a>, tag: Tag) -> Result<&'a [u8], UnreadableOperand> {
    record
        .part(tag)
        .and_then(RecordPart::readable)
        .map(|part| part.bytes)
        .ok_or(UnreadableOperand)
}

fn owner(syscall: SyscallInfo) -> Owner {
    let unchanged = if syscall.quirks & quirks::SHORT_IDS == 0 {
        u32::MAX
    } else {
        u16::MAX.into()
    };
    let id = |value: u32| (value & unchanged != unchanged).then_some(value & unchanged);
    Owner {
        uid: id(syscall.value),
        gid: id(syscall.second_value),
    }
}
