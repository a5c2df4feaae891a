//! File events.

use std::sync::Arc;

use sandtrail_common::kernel::{Act, Op, Tag, opened, traits};

use super::path::{RawPath, Spelled};
use super::record::{Part, Record};
use super::routine::Interest;
use super::symlinks::{self, Links, Viewpoint};
use crate::event::text::Encoding;
use crate::event::{Access, Event, File, Kind, Owner};

/// A piece of the record could not be read in the kernel, so the event cannot be told.
pub struct Unreadable;

pub struct Files {
    /// The last walk with its flags, and its file: a program often opens one path again and again.
    last: (Vec<u8>, u8, Option<(File, Interest)>),
    links: Links,
}

impl Files {
    pub fn new() -> Files {
        Files {
            last: Default::default(),
            links: Links::new(256),
        }
    }

    /// An open that the kernel resolved. `blank` has the event's time and process.
    pub fn opened(&mut self, walk: Part, how: u8, blank: Event, out: &mut Vec<Event>) {
        let (bytes, flags, known) = &mut self.last;
        if (&bytes[..], *flags) != (walk.bytes, walk.flags) {
            walk.bytes.clone_into(bytes);
            (*flags, *known) = (walk.flags, None);
        }
        let find = || {
            let file = file(&RawPath::from_walk(walk), None);
            let interest = Interest::of(&file.path);
            (file, interest)
        };
        let (file, interest) = known.get_or_insert_with(find).clone();
        open(file, interest, how, 0, blank, out);
    }

    /// A call that named its files. `blank` has the event's time, process and error.
    pub fn called(
        &mut self,
        record: &Record,
        op: Op,
        act: Act,
        blank: Event,
        out: &mut Vec<Event>,
    ) -> Result<(), Unreadable> {
        let flags = act.flags as i32;
        let follows = act.traits & traits::NO_FOLLOW == 0 && flags & libc::AT_SYMLINK_NOFOLLOW == 0;
        let first = |follow: bool| self.resolve(record, &blank, Tag::Name, follow);
        let one = |follow: bool| Ok(file(&first(follow)?, None));
        let second = || self.resolve(record, &blank, Tag::ToName, false);
        let mode = Some(format!("{:04o}", act.value & 0o7777).into());
        let (kind, file) = match op {
            Op::Open => {
                let flags = if act.traits & traits::CREAT == 0 {
                    flags
                } else {
                    libc::O_WRONLY
                };
                if flags & libc::O_PATH == 0 {
                    let file = one(flags & libc::O_NOFOLLOW == 0)?;
                    let interest = Interest::of(&file.path);
                    open(
                        file,
                        interest,
                        how_asked(flags, record.errno()),
                        record.errno(),
                        blank,
                        out,
                    );
                }
                return Ok(());
            }
            Op::Delete => (Kind::FileDelete, one(false)?),
            Op::Mkdir => (
                Kind::FileMkdir,
                File {
                    mode,
                    ..one(false)?
                },
            ),
            Op::Mknod => (
                Kind::FileMknod,
                File {
                    mode,
                    ..one(false)?
                },
            ),
            Op::Truncate => (Kind::FileTruncate, one(true)?),
            Op::Chmod => (
                Kind::FileChmod,
                File {
                    mode,
                    ..one(follows)?
                },
            ),
            Op::Chown => (
                Kind::FileChown,
                File {
                    owner: Some(owner(act)),
                    ..one(follows)?
                },
            ),
            Op::Xattr if text(record, Tag::ToName)?.starts_with(b"system.posix_acl_") => {
                (Kind::FileChmod, one(follows)?)
            }
            Op::Rename => {
                let exchanged = act.flags & libc::RENAME_EXCHANGE != 0;
                (
                    Kind::FileRename,
                    File {
                        exchanged,
                        ..file(&first(false)?, Some(&second()?))
                    },
                )
            }
            Op::Link => {
                let target = first(flags & libc::AT_SYMLINK_FOLLOW != 0)?;
                (
                    Kind::FileLink,
                    File {
                        symbolic: Some(false),
                        ..file(&target, Some(&second()?))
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
                        ..file(&target, Some(&link))
                    },
                )
            }
            _ => return Ok(()),
        };
        match (op, record.errno(), &file.to) {
            (Op::Symlink, 0, Some(link)) => self
                .links
                .insert(link.as_bytes().into(), text(record, Tag::Name)?.into()),
            (Op::Delete, 0, _) => drop(self.links.take(&file.path.as_bytes().into())),
            // It may have been a folder with links in it.
            (Op::Rename, 0, Some(to)) => {
                self.links.retain(|link| {
                    !link.starts_with(file.path.as_bytes()) && !link.starts_with(to.as_bytes())
                });
            }
            _ => {}
        }
        // Programs clear the way and make folders without looking first.
        let changed_nothing = matches!(
            (op, record.errno()),
            (Op::Mkdir, libc::EEXIST) | (Op::Delete, libc::ENOENT)
        );
        let routine = changed_nothing && Interest::of(&file.path) != Interest::Sensitive;
        out.push(Event {
            kind,
            file: Some(file),
            routine,
            ..blank
        });
        Ok(())
    }

    /// The absolute path of the name under `tag`.
    pub fn resolve(
        &self,
        record: &Record,
        event: &Event,
        tag: Tag,
        follow_last: bool,
    ) -> Result<RawPath, Unreadable> {
        let base = if tag == Tag::Name {
            Tag::Base
        } else {
            Tag::ToBase
        };
        let name = Spelled::from_record(record, tag, base).ok_or(Unreadable)?;
        Ok(self.follow(&name, record, event, follow_last))
    }

    pub fn follow(
        &self,
        name: &Spelled,
        record: &Record,
        event: &Event,
        follow_last: bool,
    ) -> RawPath {
        // Most of a build's calls look for files that are not there, and those must stay cheap.
        if record.errno() == libc::ENOENT {
            return name.lexical();
        }
        let viewpoint = Viewpoint {
            pid: record.header.pid,
            root: record.value(Tag::Root),
            time: event.time,
            links: &self.links,
        };
        symlinks::resolve(name, follow_last, viewpoint)
    }
}

fn open(file: File, interest: Interest, how: u8, errno: i32, blank: Event, out: &mut Vec<Event>) {
    let access = match how & (opened::READ | opened::WRITE) {
        opened::READ => Access::Read,
        opened::WRITE => Access::Write,
        _ => Access::ReadWrite,
    };
    let created = how & opened::CREATED != 0;
    let emptied = how & opened::EMPTIED != 0 && !created && interest != Interest::Sink;
    // Nobody would look for a change among the reads.
    let truncation = (emptied && access == Access::Read).then(|| Event {
        kind: Kind::FileTruncate,
        file: Some(file.clone()),
        ..blank.clone()
    });
    let routine = interest.is_routine(access != Access::Read || created, errno);
    out.push(Event {
        kind: Kind::FileOpen,
        file: Some(File {
            access: Some(access),
            created,
            emptied,
            ..file
        }),
        routine,
        ..blank
    });
    out.extend(truncation);
}

/// The `opened` bits that can be told from the flags alone.
pub fn how_asked(flags: i32, errno: i32) -> u8 {
    let must_create = libc::O_CREAT | libc::O_EXCL;
    let created = if errno == 0 && flags & must_create == must_create {
        opened::CREATED
    } else {
        0
    };
    let emptied = if errno == 0 && flags & libc::O_TRUNC != 0 {
        opened::EMPTIED
    } else {
        0
    };
    created
        | emptied
        | match flags & libc::O_ACCMODE {
            libc::O_RDONLY => opened::READ,
            libc::O_WRONLY => opened::WRITE,
            _ => opened::READ | opened::WRITE,
        }
}

fn file(path: &RawPath, to: Option<&RawPath>) -> File {
    if let (Ok(text), None) = (str::from_utf8(&path.bytes), to) {
        return File {
            path: text.into(),
            truncated: path.cut,
            ..File::default()
        };
    }
    let encoding = Encoding::for_all([path].into_iter().chain(to).map(|path| &path.bytes[..]));
    let text = |path: &RawPath| Arc::from(encoding.text(&path.bytes));
    let truncated = path.cut || to.is_some_and(|to| to.cut);
    File {
        path: text(path),
        to: to.map(text),
        truncated,
        escaped: encoding.escaped,
        ..File::default()
    }
}

fn text<'a>(record: &Record<'a>, tag: Tag) -> Result<&'a [u8], Unreadable> {
    record
        .part(tag)
        .and_then(Part::readable)
        .map(|part| part.bytes)
        .ok_or(Unreadable)
}

fn owner(act: Act) -> Owner {
    let unchanged = if act.traits & traits::SHORT_IDS == 0 {
        u32::MAX
    } else {
        u16::MAX.into()
    };
    let id = |value: u32| (value & unchanged != unchanged).then_some(value & unchanged);
    Owner {
        uid: id(act.value),
        gid: id(act.second_value),
    }
}
