//! What the probes see. These need little but this binary, so they also run in the virtual
//! machines.

#[cfg(target_arch = "x86_64")]
mod compat;
mod destinations;
mod differential;
mod dns;
mod file;
mod loss;
mod network;
mod paths;
mod process;
mod scope;
mod uring;

pub fn tests() -> Vec<libtest_mimic::Trial> {
    let modules = [
        process::tests(),
        file::tests(),
        paths::tests(),
        network::tests(),
        dns::tests(),
        destinations::tests(),
        uring::tests(),
        #[cfg(target_arch = "x86_64")]
        compat::tests(),
        scope::tests(),
        loss::tests(),
        differential::tests(),
    ];
    modules.into_iter().flatten().collect()
}
