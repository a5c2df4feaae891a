//! Half an hour of sandboxes coming and going under one daemon.

use std::io::Write;
use std::time::{Duration, Instant};

use super::proc_number;
use crate::harness::{Fixture, RunExt, http};

const SPAN: Duration = Duration::from_mins(30);
const SAMPLES: u32 = 10;
const ALIVE: usize = 20;

/// How many entries the hash maps of this process, which we started, hold in the kernel.
fn map_entries(pid: u32) -> u64 {
    const GET_NEXT_KEY: i32 = 4;
    const GET_FD_BY_ID: i32 = 14;
    const HASH_TYPES: [f64; 2] = [1.0, 9.0];
    let fdinfo = std::fs::read_dir(format!("/proc/{pid}/fdinfo"))
        .unwrap()
        .flatten()
        .map(|file| file.path().display().to_string());
    let ids = fdinfo
        .filter(|file| HASH_TYPES.contains(&proc_number(file, "map_type:")))
        .map(|file| proc_number(&file, "map_id:") as u32);
    let count = |id: u32| {
        let map = sys!(SYS_bpf, GET_FD_BY_ID, [id, 0, 0].as_ptr(), 12);
        let mut key = [0_u8; 256];
        let mut count = 0;
        let key = key.as_mut_ptr() as u64;
        while try_sys!(
            SYS_bpf,
            GET_NEXT_KEY,
            [map as u64, if count == 0 { 0 } else { key }, key].as_ptr(),
            24
        ) == 0
        {
            count += 1;
        }
        sys!(SYS_close, map);
        count
    };
    std::collections::BTreeSet::from_iter(ids)
        .into_iter()
        .map(count)
        .sum()
}

pub fn run(fixture: &Fixture) {
    let url = http::serve(|_, client| {
        drop(client.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n"))
    });
    let config = format!(
        "version = 1\ndaemon.cgroups = ['boxes/*']\ndaemon.exports = \
         ['otlp={url}']\nretention.max_total_size = '64M'"
    );
    fixture.write("config.toml", &config);
    fixture.write(".netrc", "made up");
    let daemon = fixture.start_daemon(&["--config", "config.toml"]);
    let call = r#"{"id":1,"method":"tools/call","params":{"name":"sh"}}"#;
    let pid = daemon.process.id();
    let started = Instant::now();
    let mut made = 0_usize;
    println!("\nminute  sandboxes   events  lost  MB resident  descriptors  map entries");
    for sample in 1..=SAMPLES {
        while started.elapsed() < SPAN * sample / SAMPLES {
            let work = format!(
                "read line; cat .netrc > f{made}; rm f{made}; curl -s {url}; \
                 sleep 600 > /dev/null 2>&1 &"
            );
            fixture
                .sandbox_shell(
                    &format!("box-{made}"),
                    &format!("echo '{call}' | $SANDTRAIL mcp -- sh -c '{work}'"),
                )
                .assert_success();
            made += 1;
            if let Some(old) = made.checked_sub(ALIVE + 1) {
                fixture.remove_sandbox(&format!("box-{old}"));
            }
            std::thread::sleep(Duration::from_millis(300));
        }
        let (status, resident) = (
            daemon.status(),
            proc_number(&format!("/proc/{pid}/status"), "VmRSS:") / 1024.0,
        );
        let [events, lost] = ["events", "lost"].map(|name| status[name].as_u64().unwrap());
        let minute = started.elapsed().as_secs() / 60;
        let descriptors = daemon.descriptor_count();
        let entries = map_entries(pid);
        println!(
            "{minute:>6} {made:>10} {events:>8} {lost:>5} {resident:>12.1} {descriptors:>12} \
             {entries:>12}"
        );
    }
}
