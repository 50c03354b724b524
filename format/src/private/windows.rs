//! Access lists. They are read and set through handles, which the standard library opens at a path of any length.

use std::ffi::c_void;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::windows::fs::OpenOptionsExt;
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::path::Path;
use std::ptr::null_mut;

use windows_sys::Win32::Foundation::{ERROR_INVALID_FUNCTION, ERROR_NOT_SUPPORTED, GENERIC_WRITE, LocalFree};
use windows_sys::Win32::Security::Authorization::{GetSecurityInfo, SE_FILE_OBJECT};
use windows_sys::Win32::Security::{
    ACCESS_ALLOWED_ACE, ACL, ACL_REVISION, AddAccessAllowedAceEx, CONTAINER_INHERIT_ACE, DACL_SECURITY_INFORMATION,
    EqualSid, GetAce, GetTokenInformation, InitializeAcl, InitializeSecurityDescriptor, IsWellKnownSid,
    OBJECT_INHERIT_ACE, OWNER_SECURITY_INFORMATION, PSID, SE_DACL_PROTECTED, SECURITY_DESCRIPTOR,
    SetKernelObjectSecurity, SetSecurityDescriptorControl, SetSecurityDescriptorDacl, TOKEN_QUERY, TOKEN_USER,
    TokenUser, WinBuiltinAdministratorsSid, WinCreatorOwnerRightsSid, WinCreatorOwnerSid, WinLocalSystemSid,
};
use windows_sys::Win32::Storage::FileSystem::{FILE_ALL_ACCESS, FILE_FLAG_BACKUP_SEMANTICS, READ_CONTROL, WRITE_DAC};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, OpenProcessToken};

const ACCESS_ALLOWED: u8 = 0;
const ACCESS_DENIED: u8 = 1;
const DESCRIPTOR_REVISION: u32 = 1;

/// Aligned room for one identity, which has at most 68 bytes, and the structure around it.
type Buffer = [u64; 16];

/// For writing a file in a closed folder, whose list it inherits.
pub fn open_file() -> OpenOptions {
    let mut options = File::options();
    options.write(true);
    options
}

/// With its parents. It still takes [`is_closed`] to know that others are kept out.
pub fn create_folder(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)
}

/// Whether other users are kept out. The system and its administrators can open anything anyway, as root can.
pub fn is_closed(path: &Path) -> io::Result<bool> {
    let file = open(path, READ_CONTROL)?;
    let user = User::current()?;
    let (mut owner, mut list, mut descriptor) = (null_mut(), null_mut(), null_mut());
    let wanted = OWNER_SECURITY_INFORMATION | DACL_SECURITY_INFORMATION;
    // SAFETY: the handle is open. The owner, the list and its entries lie in the descriptor, which is freed last.
    // An entry is taken for an `ACCESS_ALLOWED_ACE` only if its header says so.
    unsafe {
        let handle = file.as_raw_handle();
        let no = null_mut();
        status(GetSecurityInfo(
            handle,
            SE_FILE_OBJECT,
            wanted,
            &mut owner,
            no,
            &mut list,
            null_mut(),
            &mut descriptor,
        ))?;
        let usual = [WinLocalSystemSid, WinBuiltinAdministratorsSid, WinCreatorOwnerSid, WinCreatorOwnerRightsSid];
        let is_trusted = |who| EqualSid(who, user.id()) != 0 || usual.iter().any(|&it| IsWellKnownSid(who, it) != 0);
        let is_harmless = |index: u16| {
            let mut entry: *mut c_void = null_mut();
            let is_found = GetAce(list, index.into(), &mut entry) != 0;
            let entry = entry.cast::<ACCESS_ALLOWED_ACE>();
            is_found
                && match (*entry).Header.AceType {
                    ACCESS_ALLOWED => is_trusted((&raw mut (*entry).SidStart).cast()),
                    other => other == ACCESS_DENIED,
                }
        };
        // Without a list, everyone may do anything. And an owner can always change it.
        let is_closed =
            !list.is_null() && !owner.is_null() && is_trusted(owner) && (0..(*list).AceCount).all(is_harmless);
        LocalFree(descriptor);
        Ok(is_closed)
    }
}

/// New files in it follow. A file system without access lists, such as exFAT, takes no notice.
pub fn close_folder(folder: &Path) -> io::Result<()> {
    admit_only_the_user(&open(folder, READ_CONTROL | WRITE_DAC)?, OBJECT_INHERIT_ACE | CONTAINER_INHERIT_ACE)
}

/// It is not shared, so nobody can open it in the moment before it has its list.
pub(super) fn create_closed_file(path: &Path) -> io::Result<File> {
    let access = GENERIC_WRITE | READ_CONTROL | WRITE_DAC;
    let file = open_file().create_new(true).access_mode(access).share_mode(0).open(path)?;
    match admit_only_the_user(&file, 0) {
        Ok(()) => Ok(file),
        Err(error) => {
            drop(file);
            fs::remove_file(path).and(Err(error))
        }
    }
}

/// Opens a folder too.
fn open(path: &Path, access: u32) -> io::Result<File> {
    File::options().access_mode(access).custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(path)
}

/// Replaces the list, and stops it from inheriting its folder's. Under Wine, `SetSecurityInfo` would inherit anyway.
fn admit_only_the_user(file: &File, inheritance: u32) -> io::Result<()> {
    let user = User::current()?;
    let (mut buffer, mut descriptor) = (Buffer::default(), SECURITY_DESCRIPTOR::default());
    let (list, descriptor) = (buffer.as_mut_ptr().cast::<ACL>(), (&raw mut descriptor).cast());
    // SAFETY: the list is given its buffer's size, the identity lives in `user`, and the handle is open.
    let outcome = unsafe {
        succeeded(InitializeAcl(list, size_of::<Buffer>() as u32, ACL_REVISION))?;
        succeeded(AddAccessAllowedAceEx(list, ACL_REVISION, inheritance, FILE_ALL_ACCESS, user.id()))?;
        succeeded(InitializeSecurityDescriptor(descriptor, DESCRIPTOR_REVISION))?;
        succeeded(SetSecurityDescriptorDacl(descriptor, 1, list, 0))?;
        succeeded(SetSecurityDescriptorControl(descriptor, SE_DACL_PROTECTED, SE_DACL_PROTECTED))?;
        succeeded(SetKernelObjectSecurity(file.as_raw_handle(), DACL_SECURITY_INFORMATION, descriptor))
    };
    let has_no_lists = |code| [ERROR_NOT_SUPPORTED, ERROR_INVALID_FUNCTION].contains(&(code as u32));
    outcome.or_else(|error| if error.raw_os_error().is_some_and(has_no_lists) { Ok(()) } else { Err(error) })
}

/// A `TOKEN_USER`, which points into its own buffer. A vector keeps that in place.
struct User(Vec<u64>);

impl User {
    fn current() -> io::Result<Self> {
        let mut buffer = Buffer::default().to_vec();
        let (start, size) = (buffer.as_mut_ptr().cast(), size_of::<Buffer>() as u32);
        let mut token = null_mut();
        // SAFETY: the token is ours to close once it is open, and the call is given its buffer's size.
        unsafe {
            succeeded(OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &mut token))?;
            let token = OwnedHandle::from_raw_handle(token);
            succeeded(GetTokenInformation(token.as_raw_handle(), TokenUser, start, size, &mut 0))?;
        }
        Ok(Self(buffer))
    }

    fn id(&self) -> PSID {
        // SAFETY: `current` had the buffer filled with this structure.
        unsafe { (*self.0.as_ptr().cast::<TOKEN_USER>()).User.Sid }
    }
}

fn succeeded(outcome: i32) -> io::Result<()> {
    if outcome == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn status(code: u32) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code as i32)) }
}
