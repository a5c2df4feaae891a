//! The feature `ebpf` is on by default, and means something only on Linux.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(probes)");
    if std::env::var_os("CARGO_FEATURE_EBPF").is_some()
        && std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux")
    {
        println!("cargo::rustc-cfg=probes");
    }
}
