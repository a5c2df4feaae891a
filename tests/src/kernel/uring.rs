//! Operations through io_uring give the same events as system calls, or else a gap.

use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

use io_uring::squeue::{Entry, Flags};
use io_uring::types::{DestinationSlot, Fd, OpenHow};
use io_uring::{IoUring, opcode};
use libc::*;

use super::network::sockaddr;
use crate::harness::{Fixture, field_text, linux};

tests! {
    files_give_the_usual_events,
    sqpoll_requests_are_recorded,
    sockets_give_the_usual_events,
    what_cannot_be_resolved_is_a_gap_that_names_the_process,
}

const CWD: Fd = Fd(AT_FDCWD);

fn submit(ring: &mut IoUring, request: Entry) {
    // SAFETY: each request points at literals, or at values that outlive its completion.
    unsafe { ring.submission().push(&request).unwrap() };
    ring.submit().unwrap();
}

fn result(ring: &mut IoUring) -> i32 {
    loop {
        if let Some(completion) = ring.completion().next() {
            return completion.result();
        }
        let _ = ring.submit_and_wait(1);
    }
}

fn submit_and_complete(ring: &mut IoUring, request: Entry) -> i32 {
    submit(ring, request);
    result(ring)
}

fn files_give_the_usual_events(fixture: &Fixture) {
    let trail = fixture.record(|| {
        let ring = &mut IoUring::new(8).unwrap();
        ring.submitter().register_files_sparse(4).unwrap();
        let how = OpenHow::new().flags(O_RDWR as u64);
        let slot = DestinationSlot::try_from_slot_target(1).ok();
        for request in [
            opcode::MkDirAt::new(CWD, c"d".as_ptr()).mode(0o750).build(),
            opcode::SymlinkAt::new(CWD, c"d".as_ptr(), c"link".as_ptr()).build(),
            opcode::OpenAt::new(CWD, c"link/a".as_ptr())
                .flags(O_WRONLY | O_CREAT)
                .build(),
            opcode::OpenAt2::new(CWD, c"d/a".as_ptr(), &how)
                .build()
                .flags(Flags::ASYNC),
            opcode::OpenAt::new(CWD, c"link/a".as_ptr())
                .file_index(slot)
                .build(),
            opcode::OpenAt::new(CWD, c"d/a".as_ptr())
                .flags(O_PATH)
                .build(),
            opcode::OpenAt::new(CWD, c"absent".as_ptr()).build(),
            opcode::LinkAt::new(CWD, c"d/a".as_ptr(), CWD, c"b".as_ptr()).build(),
            opcode::RenameAt::new(CWD, c"b".as_ptr(), CWD, c"c".as_ptr()).build(),
            opcode::UnlinkAt::new(CWD, c"c".as_ptr()).build(),
        ] {
            submit_and_complete(ring, request);
        }
        let file = std::fs::File::options().write(true).open("d/a").unwrap();
        // Linux 6.9 brought this request.
        if submit_and_complete(
            ring,
            opcode::Ftruncate::new(Fd(file.as_raw_fd()), 0).build(),
        ) == -EINVAL
        {
            file.set_len(0).unwrap();
        }
    });
    let expected = [
        "mkdir d 0750",
        "link d link symbolic",
        "open d/a write created",
        "open d/a read_write",
        "open d/a read",
        "open absent read ENOENT",
        "link d/a b",
        "rename b c",
        "delete c",
        "open d/a write",
        "truncate d/a",
    ];
    assert_eq!(trail.file_summaries(), expected);
    assert!(
        trail.work_dir_events().iter().all(
            |event| event["process"]["id"] == trail.of_type("process.exec")[0]["process"]["id"]
        )
    );
}

fn sqpoll_requests_are_recorded(fixture: &Fixture) {
    let trail = fixture.record(|| {
        let ring = &mut IoUring::builder().setup_sqpoll(100).build(8).unwrap();
        assert!(
            submit_and_complete(
                ring,
                opcode::OpenAt::new(CWD, c"a".as_ptr())
                    .flags(O_WRONLY | O_CREAT)
                    .build()
            ) > 0
        );
    });
    assert_eq!(trail.file_summaries(), ["open a write created"]);
    assert_eq!(
        trail.work_dir_events()[0]["process"]["id"],
        trail.of_type("process.exec")[0]["process"]["id"]
    );
}

fn sockets_give_the_usual_events(fixture: &Fixture) {
    let trail = fixture.record(|| {
        linux::unshare_network();
        let ring = &mut IoUring::new(8).unwrap();
        let listener = TcpListener::bind("127.0.0.1:80").unwrap();
        let _datagrams = UnixDatagram::bind("socket").unwrap();
        let mut socket = |family: i32, socket_type: i32| {
            Fd(submit_and_complete(
                ring,
                opcode::Socket::new(family, socket_type, 0).build(),
            ))
        };
        let sockets = [
            socket(AF_INET, SOCK_STREAM),
            socket(AF_INET, SOCK_STREAM),
            socket(AF_INET, SOCK_DGRAM),
            socket(AF_UNIX, SOCK_DGRAM),
        ];
        let unconnected = socket(AF_INET, SOCK_DGRAM);
        let unconnected_unix = socket(AF_UNIX, SOCK_DGRAM);
        let addresses: [&[u8]; 4] = [
            &sockaddr("127.0.0.1:80"),
            &sockaddr("127.0.0.1:81"),
            &sockaddr("127.0.0.1:82"),
            b"\x01\0socket",
        ];
        for (socket, address) in sockets.into_iter().zip(addresses) {
            submit_and_complete(
                ring,
                opcode::Connect::new(socket, address.as_ptr().cast(), address.len() as u32).build(),
            );
        }
        for (socket, address) in [
            (unconnected, &sockaddr("127.0.0.1:83")[..]),
            (unconnected_unix, addresses[3]),
        ] {
            let send = opcode::SendZc::new(socket, c"x".as_ptr().cast(), 1)
                .dest_addr(address.as_ptr().cast())
                .dest_addr_len(address.len() as u32);
            // SAFETY: zeros are a valid `msghdr`.
            let mut message: msghdr = unsafe { std::mem::zeroed() };
            message.msg_name = address.as_ptr().cast_mut().cast();
            message.msg_namelen = address.len() as u32;
            let is_unix = address[0] == AF_UNIX as u8;
            let request = if is_unix {
                opcode::SendMsg::new(socket, &message).build()
            } else {
                send.build()
            };
            assert!(submit_and_complete(ring, request) >= 0);
            if !is_unix {
                result(ring);
            }
        }
        submit_and_complete(
            ring,
            opcode::Accept::new(
                Fd(listener.as_raw_fd()),
                std::ptr::null_mut(),
                std::ptr::null_mut(),
            )
            .build(),
        );
        submit(
            ring,
            opcode::AcceptMulti::new(Fd(listener.as_raw_fd()))
                .build()
                .user_data(7),
        );
        for _ in 0..2 {
            let _client = TcpStream::connect("127.0.0.1:80").unwrap();
            assert!(result(ring) > 0);
        }
    });
    let mut found = trail.network_summaries();
    let connect = "connect tcp 127.0.0.1 80";
    let accept = "accept tcp 127.0.0.1 80";
    let expected = [
        connect,
        "connect tcp 127.0.0.1 81 ECONNREFUSED",
        "connect udp 127.0.0.1 82",
        "connect unix socket",
        "connect udp 127.0.0.1 83",
        "connect unix socket",
        accept,
        connect,
        accept,
        connect,
        accept,
    ];
    assert_eq!(found.split_off(2), expected);
}

fn what_cannot_be_resolved_is_a_gap_that_names_the_process(fixture: &Fixture) {
    let trail = fixture.record(|| {
        linux::unshare_network();
        let ring = &mut IoUring::new(8).unwrap();
        ring.submitter().register_files_sparse(4).unwrap();
        // With no completion, the outcome is never known.
        submit(
            ring,
            opcode::MkDirAt::new(CWD, c"silent".as_ptr())
                .build()
                .flags(Flags::SKIP_SUCCESS | Flags::IO_LINK),
        );
        crate::harness::wait_until("the folder", || std::fs::exists("silent").unwrap());
        // And a connection accepted into the ring's own table has no descriptor to look at.
        let listener = TcpListener::bind("127.0.0.1:80").unwrap();
        let _client = TcpStream::connect("127.0.0.1:80").unwrap();
        let accept = opcode::Accept::new(
            Fd(listener.as_raw_fd()),
            std::ptr::null_mut(),
            std::ptr::null_mut(),
        );
        assert_eq!(
            submit_and_complete(
                ring,
                accept
                    .file_index(DestinationSlot::try_from_slot_target(1).ok())
                    .build()
            ),
            0
        );
    });
    let pid = field_text(trail.of_type("process.exec")[0], "process.pid");
    let mut gaps = trail.summaries("gap", &["gap.reason", "process.pid", "file.path"]);
    gaps.sort();
    assert_eq!(
        gaps,
        [format!("io_uring {pid}"), format!("io_uring {pid} silent")]
    );
}
