// A driver that is too old to use. qconv names its version, which shows that it was loaded.

__declspec(dllexport) int cuDriverGetVersion(int *version) {
    *version = 11080;
    return 0;
}
