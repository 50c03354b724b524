//! From a machine with only a driver to a working GPU.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Stdio;

use qconv_test_gpus::emulated;
use serde_json::Value;

use crate::gpus::REPLY;
use crate::{User, finish, setting};

const ONE_CHECK: &str = "doctor --device cuda --skip-timing --only operations --json";

impl User {
    /// On a GPU, with no compiled kernels, no place named for NVRTC, and its scripts first on `PATH`.
    fn with_driver_only(mut self) -> Self {
        let text = |name| self.path(name).display().to_string();
        let own = [("PATH", self.path_with_scripts()), ("HOME", text("nobody")), ("QCONV_KERNELS", text("kernels"))];
        let unset = ["QCONV_NVRTC", "VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"];
        self.variables.extend(own.into_iter().chain(unset.map(|name| (name, String::new()))));
        self.on(emulated("86:256"))
    }

    /// A value for `PATH`.
    pub(crate) fn path_with_scripts(&self) -> String {
        format!("{}:{}", self.path("bin").display(), std::env::var("PATH").unwrap())
    }

    pub(crate) fn install_script(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path("bin")).unwrap();
        let path = self.path("bin").join(name);
        fs::write(&path, format!("#!/bin/sh\n{text}\n")).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }

    fn nvrtc_in_use(&self) -> String {
        let report: Value = serde_json::from_str(&self.run(ONE_CHECK)[0]).unwrap();
        report["devices"][0]["nvrtc"].as_str().unwrap().to_owned()
    }
}

/// The environment is not active, and its Python is reached through a shim, as with pyenv.
#[test]
#[ignore = "needs NVRTC and Python"]
fn the_nvrtc_that_pytorch_brings_is_found_through_the_python_on_path() {
    let user = User::new().with_driver_only();
    finish(&mut user.program(setting("QCONV_PYTHON"), "-m venv --without-pip env"), 0);
    user.install_script("python3", &format!("exec '{}' \"$@\"", user.path("env/bin/python3").display()));
    let python = user.path("env/lib").read_dir().unwrap().next().unwrap().unwrap().path();
    let wheel = python.join("site-packages/nvidia/cuda_nvrtc");
    fs::create_dir_all(&wheel).unwrap();
    symlink(setting("QCONV_NVRTC"), wheel.join("lib")).unwrap();
    assert!(user.nvrtc_in_use().contains(wheel.to_str().unwrap()));
}

/// The stand-in for curl gives an archive that is laid out as NVIDIA's are.
#[test]
#[ignore = "needs NVRTC"]
fn without_python_the_command_in_the_hint_makes_the_gpu_work() {
    let mut user = User::with_model().with_driver_only();
    user.variables.push(("QCONV_HOME", user.path("Ann's home").display().to_string()));
    ["python3", "python"].iter().for_each(|name| user.install_script(name, "exit 127"));
    fs::create_dir(user.path("cuda_nvrtc-archive")).unwrap();
    symlink(setting("QCONV_NVRTC"), user.path("cuda_nvrtc-archive/lib")).unwrap();
    user.install_script("curl", r#"mkdir -p "$(dirname "$4")" && tar -cf - cuda_nvrtc-archive >"$4""#);

    let [_, logged] = finish(&mut user.qconv(&format!("{REPLY} --device cuda")), 1);
    let command = logged.split_once("hint: run `").and_then(|(_, rest)| rest.split_once('`')).expect(&logged).0;
    finish(&mut user.shell(command), 0);
    assert!(user.nvrtc_in_use().contains("Ann's home"));
}

#[test]
#[ignore = "needs NVRTC and Python"]
fn auto_says_why_it_takes_the_cpu_and_says_it_again_once_it_serves() {
    let user = User::with_model();
    let expected = user.run(REPLY)[0].clone();
    let user = user.with_driver_only();
    user.install_script("python3", &format!("exec '{}' \"$@\"", setting("QCONV_PYTHON").display()));
    user.refused(&format!("{REPLY} --device cuda"), 1, "hint: run `python3 -m pip install --target");
    let [printed, logged] = user.run(REPLY);
    assert!(printed == expected && logged.contains("using the CPU, because the kernels for sm_86 need"), "{logged}");

    let mut server = user.qconv("serve small --port 0 --context 256");
    let mut server = server.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(server.stderr.take().unwrap()).lines().map(Result::unwrap);
    let last: Vec<String> = lines.skip_while(|line| !line.contains("chat with it")).skip(1).take(2).collect();
    server.kill().unwrap();
    server.wait().unwrap();
    assert!(last[0].contains("using the CPU") && last[1].contains("pip install"), "{last:?}");

    let user = user.on(emulated("86:256").with("EMULATED_DRIVER", "11.8"));
    assert!(user.run(REPLY)[1].contains("using the CPU, because the NVIDIA driver is for CUDA 11.8"));
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compiled_ahead_of_time_need_no_nvrtc() {
    let mut user = User::with_model().on(emulated("86:256"));
    let listed = user.json("compile 8.6 small -o kernels");
    assert_eq!(listed["programs"].as_array().unwrap().len(), user.path("kernels").read_dir().unwrap().count());
    user.refused("compile sm_86 --only nothing", 2, "no program has that text");
    user.refused("compile sm_52", 2, "from sm_60 on");

    let kernels = user.path("kernels").display().to_string();
    user.variables.extend([("QCONV_NVRTC", "/nowhere".into()), ("QCONV_KERNELS", kernels)]);
    user.run(&format!("{REPLY} --device cuda:0"));
    user.on(emulated("75:256")).refused(&format!("{REPLY} --device cuda:0"), 1, "unset QCONV_NVRTC, and run");
}

/// A release is the executable and a pack in one file, which installers copy or link to.
#[test]
#[ignore = "needs NVRTC"]
fn an_executable_that_ends_with_a_pack_needs_no_nvrtc() {
    let user = User::new().on(emulated("86:256"));
    user.run("compile sm_86 --only rows --pack rows.pack");
    user.refused("compile sm_86 --only experts --pack rows.pack", 1, "holds something else");
    let script = r#"cat "$0" rows.pack >release && chmod +x release && ln -s release link"#;
    finish(user.program("sh", "-c").args([script, env!("CARGO_BIN_EXE_qconv")]), 0);

    let doctor = |gpus, checks, code| {
        let mut command = emulated(gpus).command(user.path("link"));
        command.args(["doctor", "--device", "cuda", "--skip-timing", "--only", checks]);
        command
            .env("QCONV_NVRTC", "/nowhere")
            .env("QCONV_KERNELS", user.path("none"))
            .env("QCONV_HOME", user.path("home"));
        finish(&mut command, code)[0].clone()
    };
    let report = doctor("89:256", "row operations, 3", 0);
    assert!(report.contains("built-in kernels for sm_86") && report.contains("1 of 1 checks pass"), "{report}");
    let report = doctor("89:256", "q8_0: sums", 1);
    assert!(report.contains("no usable built-in kernels `linear q8_0`"), "{report}");
    let report = doctor("90:256", "row operations, 3", 1);
    assert!(report.contains("the kernels for sm_90 need NVRTC"), "{report}");
}
